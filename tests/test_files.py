import contextlib
import csv
import gzip
import io
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.tables.files import delimited
from lossmith.tables.files.wanted import named_in
from lossmith.tables.opening import as_table
from lossmith.tables.table import as_frame

FORMULA = "rent ~ area + district + listed + lift"


def flats():
    random, count = np.random.default_rng(0), 30
    return pd.DataFrame(
        {
            "rent": random.gamma(9, 150, count).round(2),
            "area": random.uniform(20, 120, count).round(1),
            "district": random.choice(["Süd", "Nord", "Old town"], count),
            "listed": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(300, size=count), "D"),
            "lift": random.random(count) < 0.5,
        }
    )


FLATS = flats()
CLEAN = FLATS.to_csv(index=False)
EXPECTED = ls.fit(FORMULA, FLATS).coefficients["mu"]


def spelled(sep=",", **columns):
    return FLATS.assign(**{name: FLATS[name].map(spell) for name, spell in columns.items()}).to_csv(
        index=False, sep=sep
    )


def swapped(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def header(text):
    return text + "\n" + CLEAN.partition("\n")[2]


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old and mixed line ends": CLEAN.replace("\n", "\r", 5),
    "semicolons": spelled(";"),
    "tabs": spelled("\t"),
    "bars": spelled("|"),
    "all quoted": FLATS.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaces after separators": CLEAN.replace(",", ", "),
    "decimal commas": FLATS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FLATS.to_csv(index=False, decimal=","),
    "thousands commas": spelled(rent="{:,}".format),
    "thousands points": spelled(";", rent=swapped, area=swapped),
    "thousands spaces": spelled(";", rent=lambda v: swapped(v).replace(".", "\u202f"), area=swapped),
    "swiss thousands": spelled(";", rent=lambda v: f"{v:,}".replace(",", "'")),
    "currency": spelled(rent="${:,}".format),
    "percent": spelled(area=lambda v: f"{100 * v:.0f}%"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n   \n", 3) + ",,,,\n\n",
    "title": "Rent by area, 2024\n\n" + spelled(";"),
    "export details": "sep=,\nExported:,today\nrent\n" + CLEAN,
    "group names above the header": ",Flat,,,\n" + CLEAN,
    "letter case and spaces": header(" RENT,Area ,District,LISTED,Lift"),
    "commas in another name": FLATS.assign(**{"note, if any, at all, or none, really": 1}).to_csv(index=False, sep=";"),
    "wrapped name": pd.concat([pd.Series("", FLATS.index, name="a\nb\nc"), FLATS], axis=1).to_csv(index=False),
    "separator ends every line": CLEAN.replace("\n", ",\n"),
    "separator ends the header only": CLEAN.replace("\n", ",\n", 1),
    "separator ends the rows only": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "a no-break space": CLEAN.replace("Old town", "Old\xa0town", 1),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 2),
    "capital truths": spelled(lift=lambda v: str(v).upper()),
    **{
        f"dates as {form}": spelled(listed=lambda day, form=form: day.strftime(form))
        for form in (
            "%d/%m/%Y",
            "%m/%d/%Y %I:%M %p",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%Y",
            "%B %d, %Y",
            "%Y-%m-%dT%H:%MZ",
        )
    },
}


@pytest.fixture
def write(tmp_path):
    def written(text, name="flats.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return written


def assert_same_fit(source, formula=FORMULA):
    assert ls.fit(formula, source).coefficients["mu"] == pytest.approx(EXPECTED, rel=1e-9)


def column(source, name="x"):
    return as_table(source, named_in(name)).numbers(name).values


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_same_fit(name, write):
    assert_same_fit(write(SAME[name]))


def test_every_kind_of_file(write, tmp_path, monkeypatch):
    assert_same_fit(write(gzip.compress(CLEAN.encode()), "flats [1].CSV.GZ"))
    FLATS.set_axis(FLATS.index.to_numpy() ** 2).to_parquet(tmp_path / "flats.parquet")
    assert_same_fit(str(tmp_path / "flats.parquet"), "rent ~ .")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAME["title"].encode())))
    assert_same_fit("-")


def test_a_dot_leaves_out_an_unnamed_index_and_the_response_in_any_case(write):
    assert_same_fit(write(FLATS.rename(columns={"rent": "Rent"}).to_csv()), "rent ~ .")


def test_parquet_keeps_the_order_of_categories(tmp_path):
    FLATS.astype({"district": pd.CategoricalDtype(["Süd", "Old town", "Nord"])}).to_parquet(tmp_path / "flats.pq")
    assert "district[T.Nord]" in ls.fit(FORMULA, tmp_path / "flats.pq").coefficients["mu"]


def test_workbooks(tmp_path):
    pytest.importorskip("python_calamine")
    path = tmp_path / "flats.xlsx"
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"Notes": ["on rent"]}).to_excel(book, sheet_name="About")
        FLATS.sort_values("district").to_excel(book, sheet_name="Flats", index=False, startrow=2, startcol=1)
        book.sheets["Flats"].merge_cells("D4:D7")
        pd.DataFrame({"x": [1.234, "1234.5"]}).to_excel(book, sheet_name="Mixed", index=False)
    assert_same_fit(path)
    assert_array_equal(column(path), [1.234, 1234.5])
    with pytest.raises(ls.InputError, match="Did you mean 'About'"):
        ls.fit(FORMULA, ls.File(path, sheet="about"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_asked_for_and_then_read(encoding, write):
    path = write(CLEAN.encode(encoding))
    with pytest.raises(ls.InputError, match=f"--encoding {encoding}"):
        ls.fit(FORMULA, path)
    assert_same_fit(ls.File(path, encoding=encoding))


@pytest.mark.parametrize(
    ("text", "flag", "option", "expected"),
    [
        ("x;z\n1.234;1\n950;2", "--decimal", {"decimal": ","}, [1234, 950]),
        ("x\tz\n1,234\t1\n950\t2", "--decimal", {"decimal": ","}, [1.234, 950]),
        ("x\n01/02/1970\n02/02/1970", "--date-format", {"date_format": "%d/%m/%Y"}, [31, 32]),
        ("x\n1/31/70\n2/1/70", "--date-format", {"date_format": "%m/%d/%y"}, [30, 31]),
        ("x\n1\n-\n2", "--missing", {"missing": "-"}, [1, np.nan, 2]),
        ("x z\n1 2\n3 4", "--separator", {"separator": " "}, [1, 3]),
        ("title\n" * 300 + "x\n1\n2", "--skip", {"skip": 300}, [1, 2]),
    ],
    ids=range(7),
)
def test_what_is_in_doubt_names_the_flag_that_settles_it(text, flag, option, expected, write):
    with pytest.raises(ls.InputError, match=flag):
        column(write(text))
    assert_array_equal(column(ls.File(write(text), **option)), expected)


def test_other_columns_settle_the_decimal_mark(write):
    assert_array_equal(column(write("x;z\n1.234;1,5\n950;2")), [1234, 950])
    assert_array_equal(column(write("x;z\n1.234;1.5\n950;2")), [1.234, 950])
    assert_array_equal(column(write('x,z\n"1,234",1\n"12,34,567",2')), [1234, 1234567])


@pytest.mark.parametrize("gap", ["", "NA", "n/a", " NaN ", "NULL", "#DIV/0!", ".", "?", "None"])
def test_spellings_of_a_gap(gap, write):
    assert_array_equal(column(write(f"x,z\n1.5,1\n{gap},2\n3,3")), [1.5, np.nan, 3])


def test_missing_replaces_the_usual_spellings(write):
    table = as_frame(as_table(ls.File(write("x,country\n-999,NA\n2,None\n3,\n"), missing=["-999"])))
    assert table["x"].isna().tolist() == [True, False, False]
    assert table["country"].dropna().tolist() == ["NA", "None"]


def with_cell(name, value, row=3):
    table = FLATS.astype(str)
    table.loc[row, name] = value
    return "Flats\n\n" + table.to_csv(index=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_cell("area", "about 40"), r"'area' should hold numbers.*'about 40' in line 7.*C\(area\)"),
        (with_cell("area", "40,5"), "'40,5' in line 7.*decimal mark is '.'"),
        (spelled(area="{} m2".format), "'area' should hold numbers.*text beside them"),
        (spelled(area=lambda v: v if v > 80 else "small"), "'area' should hold numbers.*'small'"),
        (with_cell("listed", "soon"), "'listed' should hold dates.*'soon' in line 7"),
        (with_cell("listed", "2024-02-31"), "'listed' should hold dates.*line 7"),
        (with_cell("district", "nord"), "'nord' in line 7, and elsewhere 'Nord'"),
        (CLEAN + "1,234.5,40,Nord,2024-01-01,True\n", "has 5 cells, but line 32 has 6"),
        (CLEAN + "1234.5,4", "has 5 cells, but line 32 has 2"),
        (CLEAN + "1234", "has 5 cells, but line 32 has 1"),
        (CLEAN.replace(",True\n", ',"True\n', 1), "quote.*never closed"),
        (CLEAN + "40000,2000,Total,,\n", r"last row.*\(line 32\).*'Total'"),
        (header("rent,aera,district,listed,lift"), "no column 'area'. Did you mean 'aera'"),
        (header("rent,area,district,listed,area"), "2 columns named 'area'"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("\n \n", "empty"),
    ],
    ids=range(16),
)
def test_a_fault_is_named_with_its_place(text, message, write):
    with pytest.raises(ls.InputError, match=message):
        ls.fit(FORMULA, write(text))


@pytest.mark.parametrize("name", ["flats.parquet", "flats.csv.gz"])
def test_a_file_that_is_not_what_its_name_says(name, write):
    with pytest.raises(ls.InputError, match=f"Cannot read .*{name}"):
        ls.fit(FORMULA, write(CLEAN, name))


def test_a_note_below_the_table_is_left_out_aloud(write):
    with pytest.warns(ls.LossmithWarning, match="Source: a survey"):
        assert_same_fit(write(CLEAN + "\nSource: a survey\n"))


def test_a_value_is_not_taken_for_the_header(write):
    with pytest.raises(ls.InputError, match="no column 'y'"):
        ls.fit("y ~ 1", write("answer,age\nn,30\ny,40\n1,50\n2,60\n"))


@pytest.mark.parametrize("values", [["1,5", "2,5", "3,25", "4,0"], ["1", "2", "3", "few"], ["$1", "$2", "$3", "$4"]])
def test_numbers_as_text_in_a_frame_do_not_become_a_factor_even_if_the_odd_row_is_dropped(values):
    table = pd.DataFrame({"y": [1, 3, 2, np.nan], "x": values})
    with warnings.catch_warnings(action="ignore"), pytest.raises(ls.InputError, match="'x' should hold numbers"):
        ls.fit("y ~ x", table)


def test_an_identifier_is_refused_as_a_factor_however_few_its_rows(write):
    path = write("y,id\n" + "".join(f"{k % 7},C{k}\n" for k in range(100)))
    with pytest.raises(ls.InputError, match="'id' has 100 different values in 100 rows"):
        ls.fit("y ~ .", path)
    assert list(ls.fit("y ~ . - id", path).coefficients["mu"]) == ["Intercept"]


def test_codes_keep_their_spelling_as_levels(write):
    codes = ["007", "07", "9007199254740993", "9007199254740992"]
    fit = ls.fit("y ~ 0 + C(code)", write("y,code\n" + "".join(f"{k * k},{codes[k % 4]}\n" for k in range(8))))
    assert list(fit.coefficients["mu"]) == [f"C(code)[{code}]" for code in sorted(codes)]


def test_new_rows_are_read_in_the_types_of_the_training_rows(write):
    levels = ["007", "F", "NA", "true", " padded"]
    fit = ls.fit("y ~ g + C(k)", {"y": np.arange(10.0) ** 2, "g": levels * 2, "k": [1] * 5 + [2] * 5})
    for level in levels:
        assert_allclose(fit.predict(write(f"G,K\n{level},02\n")), fit.predict({"g": [level], "k": [2]}))
    assert np.isnan(fit.predict(write("g,k\nF,1\n,\nF,2\n"))).tolist() == [False, True, False]
    with pytest.raises(ls.InputError, match="'7' in line 3"):
        fit.predict(write("g,k\nF,1\n7,1\n"))


def test_another_column_is_read_when_asked_for_unless_the_file_has_changed(write):
    first, second = (as_table(write(CLEAN, name), named_in("rent ~ 1")) for name in ("first.csv", "second.csv"))
    assert_array_equal(first.numbers("area").values, FLATS["area"])
    write(CLEAN + CLEAN, "second.csv")
    with pytest.raises(ls.InputError, match="has changed"):
        second.column("area")


def test_a_file_of_many_blocks(write, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 200)
    assert_same_fit(write(SAME["blank rows"]))
    with pytest.raises(ls.InputError, match="longer than the limit"):
        ls.fit(FORMULA, write("x" * 300))


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8), st.sampled_from(".,"))
def test_numbers_are_read_to_the_last_digit(tmp_path_factory, values, mark):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    path.write_text("x;z\n" + "".join(f"{value!r};0.5\n".replace(".", mark) for value in values))
    assert_array_equal(column(path), values)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*'xz,,;\t\n\n\r" 012.-/%$e\0é', "x,z\n", "NA", "1/2/2024", "true"]), max_size=25))
def test_any_text_gives_a_table_or_our_own_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes("".join(pieces).encode())
    with contextlib.suppress(ls.InputError), warnings.catch_warnings(action="ignore", category=ls.LossmithWarning):
        table = as_table(path, named_in("x ~ z"))
        assert all(len(table.column(name)) == table.rows for name in table.names)


@pytest.mark.parametrize("negative", ["({})", "{}-"])
def test_an_accountants_negatives_are_refused_with_their_remedy(negative, tmp_path):
    (tmp_path / "flats.csv").write_text(spelled(area=lambda v: negative.format(v) if v < 90 else v), encoding="utf-8")
    with pytest.raises(ls.InputError, match="with a minus before it"):
        ls.fit(FORMULA, tmp_path / "flats.csv")
