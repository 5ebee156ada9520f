"""Families with parameters for skewness and for the weight of the tails."""

from lossmith.families.family import Family, Parameter, declare, parameter

ALIASES = {
    "power_exponential": "generalized_normal",
    "shash": "sinh_arcsinh",
    "bccg": "box_cox_normal",
    "lms": "box_cox_normal",
    "bct": "box_cox_t",
}

_Z = {"z": "(y - mu)/sigma"}
# The start lies on the side to which the data lean, since at nu = 0 the skew normal's likelihood is level.
# Censoring and truncation can make them lean the wrong way, so the other side is tried too.
_LEAN = "where(average((y - mean)**3) < 0, -1, 1)"
_LOG_STUDENT = "lgamma((tau + 1)/2) - lgamma(tau/2) - log(tau*pi)/2 - (tau + 1)*log(1 + z**2/tau)/2"


def _slant(start: str) -> Parameter:
    return Parameter("nu", "real", "identity", "nu", start, unit_free=True)


skew_normal = declare(
    "skew_normal",
    "log(2) - log(2*pi)/2 - log(sigma) - z**2/2 + log_normal_cdf(nu*z)",
    "real",
    parameter("mu", "real", f"mean - sd*{_LEAN}"),
    parameter("sigma", "positive", "1.4*sd"),
    _slant(f"2*{_LEAN}; -2*{_LEAN}"),
    let={**_Z, "shift": "sqrt(2/pi)*nu/sqrt(1 + nu**2)"},
    about="Mildly skewed noise with light tails (Azzalini's); nu = 0 is the Gaussian.",
    mean="mu + sigma*shift",
    variance="sigma**2*(1 - shift**2)",
)

skew_t = declare(
    "skew_t",
    f"log(2) - log(sigma) + {_LOG_STUDENT} + log_student_cdf(tau + 1, nu*z*sqrt((tau + 1)/(tau + z**2)))",
    "real",
    parameter("mu", "real", "median - iqr*where(mean < median, -1, 1)/2"),
    parameter("sigma", "positive", "0.85*iqr"),
    _slant("where(mean < median, -1, 1)"),
    parameter("tau", "positive", "5"),
    let={**_Z, "shift": "nu/sqrt(1 + nu**2)*sqrt(tau/pi)*exp(-log_rising((tau - 1)/2, 1/2))"},
    about="Skewed noise with outliers (Azzalini's); nu = 0 is Student's t with tau degrees of freedom.",
    mean="where(tau > 1, mu + sigma*shift, nan)",
    variance="where(tau > 2, sigma**2*(tau/(tau - 2) - shift**2), where(tau > 1, inf, nan))",
    log_cdf="log_skew_student_cdf(z, nu, tau)",
    log_sf="log_skew_student_cdf(-z, -nu, tau)",
)

sinh_arcsinh = declare(
    "sinh_arcsinh",
    "-log(2*pi)/2 + log(tau) - log(sigma) + log(cosh(w)) - log(1 + z**2)/2 - sinh(w)**2/2",
    "real",
    parameter("mu", "real", "median"),
    parameter("sigma", "positive", "0.7*mad"),
    parameter("nu", "real", "0"),
    parameter("tau", "positive", "0.7"),
    let={**_Z, "w": "tau*asinh(z) - nu"},
    about="Noise of any skewness nu, with tails heavier (tau < 1) or lighter (tau > 1) than the Gaussian's.",
    cdf="normal_cdf(sinh(w))",
    log_cdf="log_normal_cdf(sinh(w))",
    log_sf="log_normal_cdf(-sinh(w))",
    quantile="mu + sigma*sinh((asinh(normal_quantile(probability)) + nu)/tau)",
)

generalized_normal = declare(
    "generalized_normal",
    "log(nu) - log(2) - log(sigma) - lgamma(1/nu) - x",
    "real",
    parameter("mu", "real", "mean"),
    parameter("sigma", "positive", "sqrt(2)*sd"),
    parameter("nu", "positive", "2"),
    let={
        **_Z,
        "x": "abs(z)**nu",
        "tail": "where(x > 0, log_gamma_sf(1/nu, x), log1p(-abs(z)/gamma(1 + 1/nu))) - log(2)",
        "mass": "2*min(probability, 1 - probability)",
    },
    about="Symmetric noise whose loss is the error to the power nu: 1 is Laplace, and 2 is Gaussian.",
    mean="mu",
    variance="sigma**2*exp(lgamma(3/nu) - lgamma(1/nu))",
    cdf="where(z < 0, gamma_sf(1/nu, x)/2, 1 - gamma_sf(1/nu, x)/2)",
    log_cdf="where(z < 0, tail, log1mexp(tail))",
    log_sf="where(z < 0, log1mexp(tail), tail)",
    quantile="mu + sigma*sign(probability - 1/2)*gamma_upper_quantile(1/nu, mass)**(1/nu)",
)


def _box_cox(name: str, log_density: str, law: str, *further: Parameter, about: str) -> Family:
    """((y/mu)^nu - 1)/(nu sigma) follows a symmetric law, cut off at the `edge` where y would leave its range.

    `law` is the start of a call to that law's functions, with {} for the kind of function.
    """
    cdf, quantile, log_cdf = law.format("cdf"), law.format("quantile"), f"log_{law.format('cdf')}"

    def log_height(point: str) -> str:
        return f"({log_density.replace('z**2', f'({point})**2')})"

    def tail(point: str, is_cut: str) -> str:
        far = f"{log_cdf}{point}) + where({is_cut}, log1mexp({log_cdf}-edge) - {log_cdf}{point})), 0)"
        return f"where(({is_cut}) and gap*(1 + edge) < 1e-4, sliver, {far}) - kept"

    return declare(
        name,
        f"nu*ratio - log(y) - log(sigma) + {log_density} - kept",
        "positive",
        parameter("mu", "positive", "median", link="identity"),
        parameter("sigma", "positive", "1.2*average(abs(log(y/median)))"),
        # The cut-off puts a valley at nu = 0, and there may be a maximum on each side.
        parameter("nu", "real", "0.5; -0.5"),
        *further,
        let={
            "ratio": "log(y/mu)",
            "z": "ratio*exprel(nu*ratio)/sigma",
            "edge": "1/(sigma*sqrt(nu**2 + 1e-60))",
            "kept": f"{log_cdf}edge)",
            "point": f"{quantile}probability*{cdf}edge) + where(nu > 0, {cdf}-edge), 0))",
            # Near the edge a difference of CDFs has no digits left, and the midpoint rule is exact.
            "gap": "edge*exp(nu*ratio)",
            "sliver": f"log(edge) + nu*ratio + {log_height('edge - gap/2')}",
            "log_share": "log(where(nu > 0, probability, 1 - probability)) + kept",
            "reach": f"exp(log_share - {log_height('edge')})",
        },
        about=about,
        cdf="where(nu > 0 and gap*(1 + edge) < 1e-4, exp(sliver - kept), "
        f"max({cdf}z) - where(nu > 0, {cdf}-edge), 0), 0)/{cdf}edge))",
        log_cdf=tail("z", "nu > 0"),
        log_sf=tail("-z", "nu < 0"),
        quantile="where(probability >= 1, inf, where(probability > 0, mu*exp(where(reach*(1 + edge) < 1e-5, "
        f"(log_share - {log_height('edge - reach/2')} - log(edge))/nu, "
        "sigma*point*logrel(max(nu*sigma*point, -1)))), 0))",
    )


box_cox_normal = _box_cox(
    "box_cox_normal",
    "-log(2*pi)/2 - z**2/2",
    "normal_{}(",
    about="Reference centiles by the LMS method: median mu, relative spread sigma and Box-Cox power nu.",
)

box_cox_t = _box_cox(
    "box_cox_t",
    _LOG_STUDENT,
    "student_{}(tau, ",
    parameter("tau", "positive", "10"),
    about="The LMS method with outliers: Student's t, with tau degrees of freedom, after the Box-Cox power.",
)
