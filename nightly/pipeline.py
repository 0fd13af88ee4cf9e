"""A night's work on each library: load, tune, compile, judge and publish."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from tilewright.codegen.targets.cores import usable_cores
from tilewright.compiler.choose import choose_all
from tilewright.compiler.job import CompileJob, CompileResult, write_library
from tilewright.compiler.workload import Workload, notices, platform_of
from tilewright.db.address import file_of
from tilewright.db.log import TuningLog
from tilewright.db.records import Night
from tilewright.errors import TilewrightError, explained
from tilewright.graph.frontends.load import load_model
from tilewright.nightly.gate import Judge, Library, Ruling
from tilewright.nightly.job_file import Job, Recipe, in_its_terms
from tilewright.nightly.manifest import Entry, digest
from tilewright.nightly.release_store import Shelf
from tilewright.nightly.summary import LibrarySummary
from tilewright.nightly.tuning import Project, Rounds, by_target
from tilewright.tuner.environment import Here, Rig, Site, open_site, require_extensions
from tilewright.version import VERSION

UNFINISHED = Ruling("skipped", "The job ended before it.")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Shift:
    """What it knows of each library goes by that library's file name."""

    def __init__(self, job: Job, shelf: Shelf, tell: Callable[[str], None]) -> None:
        self.errors: list[str] = []  # that are not one library's
        self.projects: dict[str, Project] = {}
        self.rounds = Rounds(job, self.errors, tell)
        self._job, self._shelf, self._tell = job, shelf, tell
        self._entries: dict[str, Entry] = {}
        self._rulings: dict[str, Ruling] = {}

    @contextmanager
    def surviving(self, *recipes: Recipe) -> Iterator[None]:
        """Whatever goes wrong fails only these libraries, or with none given, goes on record."""
        try:
            yield
        except Exception as error:
            text = in_its_terms(explained(error))
            for recipe in recipes:
                self._rulings.setdefault(recipe.library, Ruling("failed", text))
            if not recipes and text not in self.errors:
                self.errors.append(text)

    def work(self, started: float) -> None:
        for library in sorted(
            self._shelf.published.keys() - {r.library for r in self._job.recipes}
        ):
            path = self._shelf.current / library
            notices.warning(f"The job no longer makes {path}. It stays published until deleted.")
        if path_of_log := file_of(self._job.log):
            path_of_log.parent.mkdir(parents=True, exist_ok=True)
        TuningLog(self._job.log, write=True).database.close()  # a bad one ends the job at once
        with open_site(self._job.cluster) as site:
            for recipe in self._job.recipes:
                with self.surviving(recipe):
                    self.projects[recipe.library] = self._load(recipe, site)
            projects = list(self.projects.values())
            with self.surviving():
                self.rounds.run(site, projects, started)
            for target, own in by_target(projects).items():
                recipes = [project.recipe for project in own]
                with self.surviving(*recipes), site.rig(target, self._job.timeout) as rig:
                    for project in own:
                        with self.surviving(project.recipe):
                            self._finish(project, rig)

    def publish(self) -> str | None:
        """Returns the name of the new release, if there is one."""
        news = [name for name, ruling in self._rulings.items() if ruling.outcome == "published"]
        try:
            return self._shelf.publish([self._entries[n] for n in news]).name if news else None
        except TilewrightError as error:
            for name in news:
                self._rulings[name] = replace(
                    self._rulings[name], outcome="failed", reason=str(error)
                )
            return None

    def record(self) -> None:
        for name, ruling in self._rulings.items():
            if ruling.seconds:
                project = self.projects[name]
                night = Night(name, ruling.outcome, ruling.seconds, ruling.previous_seconds)
                where = (platform_of(project.target), project.target.machine.description)
                with TuningLog(self._job.log, write=True) as log:
                    log.add_night(*where, project.workload.record, night)

    def summarise(self, recipe: Recipe) -> LibrarySummary:
        name, project = recipe.library, self.projects.get(recipe.library)
        ruling, target = self._rulings.get(name, UNFINISHED), project.target if project else None
        before, fresh = self._shelf.published.get(name), self._entries.get(name)
        changed = [
            task.title
            for task in (project.workload.tasks if project else ())
            if before and fresh and before.schedules.get(task.id) != fresh.schedules[task.id]
        ]
        return LibrarySummary(
            library=name,
            name=recipe.name,
            machine=target.machine.name if target else None,
            target=target.name if target else recipe.wish.name,
            threads=target.threads if target else recipe.wish.threads,
            **vars(ruling),
            changed_tasks=tuple(changed),
        )

    def _load(self, recipe: Recipe, site: Site) -> Project:
        published = self._shelf.published.get(recipe.library)
        target = site.target(recipe.wish, usual=published.machine if published else None)
        if isinstance(site, Here) and target.threads > usable_cores():
            notices.warning(
                f"{recipe.library} is for {target.threads} threads, and this machine has "
                f"{usable_cores()} cores, so its times say little. Use a machine with more."
            )
        model = load_model(recipe.model, recipe.input_shapes)
        named = tuple(f"{recipe.name}: {notice}" for notice in model.notices)
        model = replace(model, name=recipe.name, notices=named)
        workload = Workload.of(model, target=target)
        require_extensions(target, workload)
        return Project(recipe, target, workload)

    def _finish(self, project: Project, rig: Rig) -> None:
        recipe, workload, shelf = project.recipe, project.workload, self._shelf
        self._tell(f"Compiling, checking and racing {recipe.library}.")
        with TuningLog(self._job.log) as log:
            choices = choose_all(log, workload, project.target)
        job = CompileJob(
            recipe.model,
            shelf.draft(recipe.library),
            module_name=recipe.module.common_name,
            variant=recipe.module.variant,
        )
        result = write_library(job, workload, project.target, choices)
        self._entries[recipe.library] = entry = _entry(project, result)
        before, path = shelf.published.get(recipe.library), shelf.current / recipe.library
        published = Library(before, path) if before and path.exists() else None
        judge = Judge(rig, workload.model.graph)
        self._rulings[recipe.library] = judge.rule(Library(entry, result.library), published)


def _entry(project: Project, result: CompileResult) -> Entry:
    recipe, wish, record = project.recipe, project.recipe.wish, project.workload.record
    return Entry(
        library=recipe.library,
        sha256=digest(result.library),
        header=result.header.name,
        header_sha256=digest(result.header),
        name=recipe.name,
        model_sha256=record.content_hash,
        inputs=json.loads(record.inputs),
        settings={
            "targets": wish.name or "native",
            "threads": wish.threads,
            "machine": wish.machine,
            "winograd": wish.winograd,
            "module_name": recipe.module.name,
        },
        machine=result.machine,
        target=result.target,
        extensions=list(result.extensions),
        threads=result.threads,
        schedules={
            task.id: {"template": task.template, "knobs": task.knobs} for task in result.tasks
        },
        release=VERSION,
        built_at=timestamp(),
    )
