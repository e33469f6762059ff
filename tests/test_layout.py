import re

import pytest

from tests.readme import ROOT


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("jaxops", "gradcheck|compare"), ("gradcheck", "compare"), ("compare", "gradcheck")],
)
def test_packages_import_only_what_they_may(package, forbidden):
    imports = re.compile(rf"^\s*(from|import) ({forbidden}|jax\._src|torch)\b", re.MULTILINE)
    files = list((ROOT / package).rglob("*.py"))
    assert files
    assert [file for file in files if imports.search(file.read_text(encoding="utf-8"))] == []
