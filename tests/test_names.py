"""The names in the source."""

import ast
from collections import Counter

from support.paths import REPOSITORY

PACKAGE = REPOSITORY / "src/tilewright"


def test_no_two_classes_share_a_name():
    files = [*PACKAGE.glob("*.py"), *(x for own in PACKAGE.iterdir() for x in own.rglob("*.py"))]
    trees = (ast.parse(path.read_text()) for path in files)
    names = Counter(x.name for tree in trees for x in ast.walk(tree) if isinstance(x, ast.ClassDef))
    assert names["TaskTuner"] == 1
    assert [name for name, count in names.items() if count > 1] == []
