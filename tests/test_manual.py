"""The manual's snippets and the docstrings' examples run.

`python -m tests.test_manual` rewrites the tutorial's printed output and plots.
"""

import contextlib
import doctest
import inspect
import io
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import leapjet as lj

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
SNIPPET = re.compile(
    r"(?:<!-- needs: (?P<platform>\w+) -->\s*)?```python\n(?P<code>.*?)```"
    r"(?:\s*```text\n(?P<output>.*?)```)?",
    re.DOTALL,
)
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
    if page != TUTORIAL and SNIPPET.search(page.read_text("utf-8"))
]
# MODE is an instance of PyTensor's class, and has that class's docstring.
PUBLIC = {name: getattr(lj, name) for name in lj.__all__ if name != "MODE"} | {
    f"{owner.__name__}.{name}": member
    for owner in (lj.CompiledModel, lj.Report)
    for name, member in vars(owner).items()
    if not name.startswith("_")
}


def has_device(platform):
    try:
        return bool(jax.devices(platform))
    except RuntimeError:
        return False


def run(page, names):
    """Run a page's snippets in order, and return each one that shows output with what it prints."""
    plt.switch_backend("agg")
    text, shown = page.read_text("utf-8"), []
    for snippet in SNIPPET.finditer(text):
        # The padding gives a traceback the page's own line numbers.
        padding = "\n" * text.count("\n", 0, snippet.start("code"))
        code = compile(padding + snippet["code"], str(page), "exec")
        if snippet["platform"] and not has_device(snippet["platform"]):
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        if snippet["output"] is not None:
            shown.append((snippet, printed.getvalue()))
    plt.close("all")
    return shown


def test_the_tutorial_prints_and_plots_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = run(TUTORIAL, {})
    assert shown
    for snippet, printed in shown:
        texts = printed, snippet["output"]
        assert NUMBER.sub("", texts[0]).split() == NUMBER.sub("", texts[1]).split()
        found, expected = (np.array(NUMBER.findall(text), float) for text in texts)
        # Another machine makes other draws. That moves an ESS by tens of percent, and little else.
        slack = np.where(expected > 100, 0.4, 0.03) * expected + 0.011
        assert (abs(found - expected) <= slack).all(), printed
    plots = {plot.name for plot in tmp_path.glob("*.png")}
    assert plots == {plot.name for plot in DOCS.glob("tutorial-*.png")}


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": page.stem}
    if "tutorial.md)" in page.read_text("utf-8"):
        run(TUTORIAL, names)
    run(page, names)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_gives_what_it_shows(name):
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_a_call_documents_its_parameters_result_and_errors(name):
    text = inspect.getdoc(PUBLIC[name]).replace("\nYields\n", "\nReturns\n")
    _, *parts = re.split(r"\n(\w+)\n-+\n", text)
    assert parts[::2] == ["Parameters", "Returns", "Raises", "Examples"]
    entries = ", ".join(re.findall(r"^\**(\w.*)", parts[1], re.MULTILINE)).split(", ")
    assert set(entries) == set(inspect.signature(PUBLIC[name]).parameters) - {"self"}


def test_the_reference_has_every_public_name():
    listed = re.findall(r"::: leapjet\.(\w+)", (DOCS / "reference.md").read_text("utf-8"))
    assert sorted(listed) == sorted(lj.__all__)


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md", "zensical.toml"])
def test_a_table_of_contents_lists_every_page(contents):
    listed = set(re.findall(r"[\w-]+\.md", (ROOT / contents).read_text("utf-8")))
    assert listed - {"CHANGELOG.md"} | {"index.md"} == {page.name for page in DOCS.glob("*.md")}


def renew_tutorial():
    text = TUTORIAL.read_text("utf-8")
    with contextlib.chdir(DOCS):
        for snippet, printed in reversed(run(TUTORIAL, {})):
            text = text[: snippet.start("output")] + printed + text[snippet.end("output") :]
    TUTORIAL.write_text(text, "utf-8")


if __name__ == "__main__":
    renew_tutorial()
