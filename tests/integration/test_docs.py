"""The manual's code, signatures and links."""

import doctest
import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch

import torchext
import torchext.distributed
import torchext.transformers
import torchext.trl

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: getattr(module, name)
    for module in (
        torchext,
        torchext.nn,
        torchext.distributed,
        torchext.distributions,
        torchext.transformers,
        torchext.trl,
    )
    for name in module.__all__
    if name != "nn"
}


def find_blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder(recurse=False).find(
        PUBLIC[name], globs={"torch": torch, "torchext": torchext}
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted
    assert not outcome.failed


def find_code_pages():
    for page in PAGES:
        if code := find_blocks(page, "python"):
            marks = [pytest.mark.slow] * ("from_pretrained" in code)
            yield pytest.param(code, marks=marks, id=page.name)


@pytest.mark.parametrize("code", list(find_code_pages()))
def test_code_in_the_docs(code, monkeypatch):
    torchrun_variables = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in torchrun_variables.items():
        monkeypatch.setenv(name, str(value))
    try:
        exec(code, {})
    finally:
        torchext.trl.unpatch_trainers()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_signatures_in_the_reference():
    text = find_blocks(ROOT / "docs/reference.md", "text")
    signatures = re.findall(r"^(?:\w+\.)?(\w+)\(((?:[^()]|\(\))*)\)", text, re.M)
    assert {name for name, _ in signatures} >= PUBLIC.keys() - {"Softmin", "RowStatistics"}
    for name, parameters in signatures:
        if "..." not in parameters:
            documented = inspect.signature(eval(f"lambda {' '.join(parameters.split())}: 0"))
            actual = inspect.signature(PUBLIC[name]).parameters.values()
            expected = [x.replace(annotation=x.empty) for x in actual]
            assert list(documented.parameters.values()) == expected, name


def test_commands_in_the_docs_exist():
    commands = "".join(find_blocks(page, "sh") for page in PAGES)
    targets = re.findall(r"^make (\w[\w-]*)", commands, re.M)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
    scripts = re.findall(r"^python (\w\S*)", commands, re.M)
    assert targets
    assert scripts
    assert [script for script in scripts if not (ROOT / script).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
        assert not anchor or anchor in anchors


def test_the_reference_covers_every_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in PUBLIC if not re.search(rf"\b{name}\(", reference)] == []
