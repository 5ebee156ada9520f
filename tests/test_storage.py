import dataclasses
import json
import pickle
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose, assert_array_equal

import lossmith as ls
from lossmith.families.family import Declared
from lossmith.families.registry import registered_families
from lossmith.model.storage import file as storage
from lossmith.model.storage import soundness
from lossmith.model.storage.codec import decode, encode, field_types
from lossmith.records import RECORDS
from lossmith.writing import replacing

SAVED = Path(__file__).with_name("saved")
MAKE = runpy.run_path(str(SAVED / "make.py"))
FILES = sorted(SAVED.glob("format*/*.json"))
NEW = MAKE["new_rows"]()
NEVER_IN_A_MODEL = {"rounded_family"}
predictions = MAKE["predictions"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def fitted():
    return MAKE["KINDS"]["spread"]()


@pytest.fixture
def document(fitted, tmp_path):
    fitted.save(tmp_path / "good.json")
    return json.loads((tmp_path / "good.json").read_text())


def opened(folder, text):
    (folder / "model.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ls.load(folder / "model.json")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_files_from_earlier_releases_predict_as_they_did(path):
    expected, found = json.loads(path.with_suffix(".expected").read_text()), predictions(ls.load(path), NEW)
    assert found.keys() == expected.keys()
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lossmith.LossmithWarning")
def test_every_kind_predicts_identically_in_a_new_process_and_when_pickled(tmp_path):
    expected = {}
    for kind, make in MAKE["KINDS"].items():
        try:
            fit = make()
        except ImportError:  # an extra that is not installed
            continue
        fit.save(tmp_path / f"{kind}.json")
        expected[kind] = [predictions(fit, NEW), str(fit)]
        again = pickle.loads(pickle.dumps(fit))
        assert [predictions(again, NEW), str(again)] == expected[kind]
    script = """
import json, pathlib, runpy, sys, lossmith as ls
make = runpy.run_path(sys.argv[1])
fits = {path.stem: ls.load(path) for path in pathlib.Path().glob("*.json")}
print(json.dumps({kind: [make["predictions"](fit, make["new_rows"]()), str(fit)] for kind, fit in fits.items()}))
"""
    done = subprocess.run([sys.executable, "-c", script, SAVED / "make.py"], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout) == expected, done.stderr


def test_a_loaded_fit_prints_scores_and_gives_intervals_like_the_original(fitted, tmp_path):
    fitted.save(tmp_path / "model.json")
    for again in (ls.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fitted))):
        assert str(again) == str(fitted)
        assert_array_equal(again.interval(NEW), fitted.interval(NEW))
        assert again.evaluate(NEW).nll == fitted.evaluate(NEW).nll
        with pytest.raises(ls.InputError, match="training rows"):
            again.predict()


def test_the_file_does_not_grow_with_the_rows(tmp_path):
    sizes = []
    for count in (50, 5_000):
        ls.fit("y ~ x + group", MAKE["rows"](count, 0)).save(tmp_path / "model.json")
        sizes.append((tmp_path / "model.json").stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 200


def test_an_exact_fit_with_its_infinities_is_strict_json(tmp_path):
    with pytest.warns(ls.LossmithWarning, match="residuals are all zero"):
        fit = ls.fit("y ~ x", {"y": [2, 4, 6, 8], "x": [1, 2, 3, 4]})
    fit.save(tmp_path / "model.json")
    json.loads((tmp_path / "model.json").read_text(), parse_constant=pytest.fail)
    assert ls.load(tmp_path / "model.json").log_likelihood == np.inf


def test_every_record_is_known_at_load_and_has_a_saved_example(root):
    source = "".join(path.read_text(encoding="utf-8") for path in (root / "src").rglob("*.py"))
    tags = re.findall(r'^@record\("(\w+)"\)', source, re.MULTILINE)
    script = "import sys, lossmith as ls; ls.load(sys.argv[1]); print(*ls.records.RECORDS)"
    known = subprocess.run([sys.executable, "-c", script, FILES[0]], capture_output=True, text=True).stdout.split()
    assert len(set(tags)) == len(tags)
    assert set(tags) - set(known) <= NEVER_IN_A_MODEL
    saved = set(re.findall(r'"@": "(\w+)"', "".join(path.read_text() for path in FILES)))
    assert set(tags) - saved <= NEVER_IN_A_MODEL, "add a kind to tests/saved/make.py, and run it"
    assert not {"dict", "array", "float"} & set(tags)


def test_every_family_and_annotation_survives_the_codec():
    for family in registered_families():
        assert decode(json.loads(json.dumps(encode(family)))) == family
        assert not isinstance(family, Declared) or 10 * soundness._written_out(family) < soundness.MAX_WORDS
    for cls in RECORDS.values():
        assert isinstance(field_types(cls), dict)


@given(
    arrays.arrays(st.sampled_from(["f8", "f4", "i8", "i4", "?"]), arrays.array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
)
def test_arrays_keep_their_values_type_and_order(array, transposed):
    array = array.T if transposed else array
    again = decode(json.loads(json.dumps(encode(array), allow_nan=False)))
    assert_array_equal(again, array, strict=True)
    assert np.isfortran(again) == np.isfortran(array)


def test_what_is_not_data_is_refused_by_its_place(fitted, tmp_path):
    recipe = dataclasses.replace(fitted.model.recipe, methods={"solver": print})
    with pytest.raises(ls.InputError, match=r"cannot be saved: model.recipe.methods\['solver'\]"):
        ls.Fit(dataclasses.replace(fitted.model, recipe=recipe)).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


def test_another_layout_of_the_same_values_opens(document, fitted, tmp_path):
    text = json.dumps(document, indent=4, sort_keys=True).replace("\n", "\r\n").encode("utf-8-sig")
    assert opened(tmp_path, text).coefficients == fitted.coefficients


def test_bad_files_are_told_apart(document, tmp_path):
    text = json.dumps(document)
    changed = document | {"model": document["model"] | {"rows": 151}}
    for contents, message in [
        (json.dumps(document | {"format": 2, "lossmith": "9.0"}), r"newer lossmith \(9.0\).*Upgrade"),
        (text[: len(text) // 2], "cut short"),
        (json.dumps(changed), "damaged.*checksum"),
        ("y,x\n1,2\n", "not a lossmith model"),
        ('{"a": 1}', "not a lossmith model"),
        ("", "not a lossmith model"),
        (pickle.dumps([1]), "not a lossmith model"),
        ('{"a":' * 100_000, "not valid JSON"),
    ]:
        with pytest.raises(ls.InputError, match=message):
            opened(tmp_path, contents)
    with pytest.raises(ls.InputError, match="There is no file"):
        ls.load(tmp_path / "absent.json")


def test_oversized_files_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(json, "loads", None)
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(storage.MAX_FILE_BYTES + 1)
    with pytest.raises(ls.InputError, match="too large.*bytes"):
        ls.load(tmp_path / "large.json")
    with pytest.raises(ls.InputError, match="too large.*values"):
        opened(tmp_path, '{"a": [' + "[]," * storage.MAX_VALUES)


def test_a_density_in_a_file_is_parsed_and_never_run(document, tmp_path):
    witness = tmp_path / "witness"
    document["model"]["likelihood"]["family"]["density"] = f"open({str(witness)!r}, 'w')"
    with pytest.raises(ls.InputError, match="damaged"):
        opened(tmp_path, json.dumps(storage.sealed(document["model"])))
    assert not witness.exists()


def test_a_short_file_cannot_describe_a_vast_model(tmp_path):
    doubling = [["a0", "y"], *([f"a{k + 1}", f"a{k} * mu + exp(a{k})"] for k in range(40))]
    for kind, fields in [
        ("spread", {"let": doubling, "density": "a40"}),
        ("multivariate", {"outcomes": [f"y{k}" for k in range(3000)]}),
        ("mixture", {"components": 10**9}),
    ]:
        model = json.loads((MAKE["FOLDER"] / f"{kind}.json").read_text())["model"]
        model["likelihood"]["family"] |= fields
        with pytest.raises(ls.InputError, match="damaged"):
            opened(tmp_path, json.dumps(storage.sealed(model)))


def places(value):
    """Every (container, key) within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


ODD_VALUES = [None, True, 0, -1, 1, 7, 10**12, 10**400, 0.5, -1e308, "", "x", "log", "__class__", [], [[]], [0], {}]


@settings(max_examples=300)
@given(st.sampled_from(FILES), st.randoms(use_true_random=False))
def test_a_file_altered_and_sealed_again_gives_a_result_or_our_own_error(folder, path, random):
    model = json.loads(path.read_text())["model"]
    found = list(places(model))
    (container, key), (other, other_key) = random.choice(found), random.choice(found)
    if (way := random.randrange(4)) == 0:
        del container[key]
    else:
        container[key] = json.loads(json.dumps(other[other_key])) if way == 1 else random.choice(ODD_VALUES)
    try:
        with warnings.catch_warnings(action="ignore"):
            fit = opened(folder, json.dumps(storage.sealed(model)))
            assert len(predictions(fit, NEW)["mean"]) == len(NEW)
            assert str(fit)
    except ls.LossmithError:
        pass


@given(st.data())
def test_any_change_to_the_bytes_gives_the_same_model_or_our_own_error(folder, data):
    original = FILES[0].read_bytes()
    start = data.draw(st.integers(0, len(original)))
    changed = original[:start] + data.draw(st.binary(max_size=3)) + original[start + data.draw(st.integers(0, 3)) :]
    try:
        fit = opened(folder, changed)
    except ls.InputError:
        return
    assert encode(fit.model) == encode(ls.load(FILES[0]).model)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.json"
    path.write_text("old")

    def write():
        with replacing(path) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.json", "old")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and modes")
@pytest.mark.parametrize("path", [None, 3, "", "a\0b", b"model.json"])
def test_what_is_not_a_path_is_refused(fitted, path):
    for write in (fitted.save, fitted.report, lambda path: fitted.write_predictions({}, path)):
        with pytest.raises(ls.InputError, match="name of a file to write"):
            write(path)


def test_saving_again_keeps_a_link_and_the_permissions(fitted, tmp_path):
    target, link = tmp_path / "model.json", tmp_path / "latest.json"
    target.touch(0o600)
    link.symlink_to(target)
    fitted.save(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert ls.load(target).aic == fitted.aic
    with pytest.raises(ls.InputError, match="no folder"):
        fitted.save(tmp_path / "absent" / "model.json")
