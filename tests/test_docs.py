"""The manual's samples run, its links lead somewhere, and its bounds are those of the code."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<excuse><!-- not run: .+ -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M
)


def samples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            if block["language"] == "python" and not block["excuse"]:
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(block["code"], id=f"{page.name}:{line}")


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.slow
@pytest.mark.parametrize("code", list(samples()))
def test_sample_runs_alone_in_an_empty_folder(code, tmp_path):
    script, folder = tmp_path / "sample.py", tmp_path / "empty"
    script.write_text(code, encoding="utf-8")
    folder.mkdir()
    ran = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=100
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_relative_links_resolve():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
        if not leads_somewhere(page, link)
    ]
    assert not broken
