"""What a release stored, and what programs were written against, keeps working."""

import json
import shutil

import pytest
from storing import OPENERS, signatures
from support import ROOT

RELEASES = pytest.mark.parametrize("release", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)


@RELEASES
@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.filterwarnings("ignore:The mixture has used all")
def test_what_it_stored_opens_and_gives_the_same(release, opener, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "moved"))
    expected = json.loads((release / "expected.json").read_text())[opener.__name__]
    assert opener() == [pytest.approx(one, rel=1e-4) if isinstance(one, float) else one for one in expected]


@RELEASES
def test_its_names_parameters_defaults_and_flags_remain_and_no_new_parameter_is_required(release):
    known, now = set((release / "signatures.txt").read_text().splitlines()), set(signatures())
    assert not known - now
    assert not [line for line in now - known if line.partition("(")[0] in known and "=" not in line and "*" not in line]
