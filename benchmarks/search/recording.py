"""A recorded space: many schedules of one operator, each with its time on one machine."""

import json
import lzma
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from operators import Operator
from tilewright.codegen.targets.host import Machine
from tilewright.codegen.targets.target import make_target
from tilewright.search_space.space import Space

FOLDER = Path(__file__).parent / "recordings"
SUFFIX = ".json.xz"


@dataclass(frozen=True)
class Recording:
    name: str
    operator: Operator
    machine: str  # its description
    target: str
    drawn: list  # uniformly; each is [template, knobs, time over the fallback's or None]
    climbed: list  # the templates' fallbacks, and then neighbours of the fastest so far

    @staticmethod
    def load(path):
        fields = json.loads(lzma.decompress(path.read_bytes()))
        return Recording(**fields | {"operator": Operator(**fields["operator"])})

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps(asdict(self), separators=(",", ":"))
        (folder / (self.name + SUFFIX)).write_bytes(lzma.compress(text.encode()))

    @cached_property
    def space(self):
        target = make_target(self.target, self.operator.threads, Machine.parse(self.machine))
        return Space(self.operator.task(), target)

    def times(self, rows):
        return {self.space.restore(template, knobs): time for template, knobs, time in rows}


def load_all(folder):
    return [Recording.load(path) for path in sorted(folder.rglob("*" + SUFFIX))]
