"""The manual's examples run, in order, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# These take long to compile or to run. The demo has a test of its own.
SLOW = {"commands", "comparing", "preferences", "uncertainty", "welfare"}
NOT_RUN = ("dsirl demo",)

pytestmark = pytest.mark.xdist_group("manual")


def blocks(page):
    """Each one's language, its title if it has one, and its text."""
    text = PAGES[page].read_text(encoding="utf-8")
    return re.findall(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', text, re.DOTALL | re.MULTILINE)


def run(page, names, command, skipped=NOT_RUN):
    """A titled block is a file, or else a program for several machines, which test_scale.py has."""
    for language, title, text in blocks(page):
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, names)
        else:
            for line in text.splitlines():
                if line.startswith("dsirl ") and not line.startswith(skipped):
                    assert command(*shlex.split(line, comments=True)[1:]) == 0, line
    return names


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("readme"))
        return run("README", {"__name__": __name__}, None, skipped=("dsirl",))


@pytest.mark.slow
def test_the_readme_recovers_its_truth(readme):
    assert readme["fit"].converged and readme["fit"].unidentified == ()
    assert readme["fit"].params == pytest.approx({"craving": 2.0, "donut": -0.5}, abs=0.2)
    assert (np.asarray(readme["slopes"]) < 0).all()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW | {"README"}))
        for page in PAGES
        if blocks(page) and page not in ("extending", "speed")  # test_extending.py runs the first
    ],
)
def test_a_page(page, readme, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, dict(readme), command, skipped=(*NOT_RUN, "dsirl fit bus"))


@pytest.mark.slow
def test_rusts_estimates_from_the_command_line(shared, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shared("rust_bus/bus.csv"), tmp_path)
    run("problems", {}, command, skipped=("dsirl simulate", "dsirl fit essay"))
    output = capsys.readouterr().out
    assert "Log-likelihood -163.584 on 4,292 choices" in output
    found = re.search(r"RC +(\S+).*theta11 +(\S+).*RC (\S+), theta11 (\S+)", output, re.DOTALL).groups()
    assert list(map(float, found)) == pytest.approx([10.0750, 2.2930, 1.582, 0.639], abs=1e-3)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]
