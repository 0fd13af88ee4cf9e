"""The `tilewright log` commands: show, export, merge, prune and upgrade."""

import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.cli.options import AsJson, Log
from tilewright.cli.output import print_json, print_table, say, say_lines, table
from tilewright.formatting import counted, gain, platform_name, seconds
from tilewright.runtime.manifest import is_for_gpu

Destination = Annotated[str, Option("--output", "-o", help="The log to create or add to.")]


def show(
    log: Log,
    as_json: AsJson = False,
) -> None:
    """Show each task's trials, winner and failures for each machine, and each error budget."""
    from tilewright.db.address import log_address
    from tilewright.db.log import TuningLog
    from tilewright.db.mixes import NARROW_SUFFIX
    from tilewright.db.summary import layers_in_formats, summarise

    with TuningLog(address := log_address(log)) as opened:
        summary = summarise(opened)
    if as_json:
        print_json(summary)
        return
    trials = sum(task.trials for task in summary.tasks)
    say(f"{address}: {counted(trials, 'trial')} from {counted(summary.runs, 'run')}")
    mixes = {(f"{x.model}{NARROW_SUFFIX}", x.content_hash) for x in summary.budgets}
    for model in summary.models:
        if (model["name"], model["content_hash"]) not in mixes:  # each budget has a line below
            say(f"Model: {model['name']} ({str(model['content_hash'])[:12]})")
    places = groupby(summary.tasks, lambda task: (task.machine, task.target, task.threads))
    for (machine, target, threads), group in places:
        tasks, described = list(group), summary.machines.get(machine)
        kind = described.get("model") if isinstance(described, dict) else "unknown"
        print()
        threads_too = "" if is_for_gpu(target) else f", {counted(threads, 'thread')}"
        say(f"Machine {machine} ({kind}), target {target}{threads_too}")
        rows = [
            (
                *(t.id, t.title, t.trials, t.template or "-", seconds(t.best_seconds)),
                *(gain(t.best_seconds, t.fallback_seconds), t.raced_in or "-"),
            )
            for t in tasks
            if not t.superseded
        ]
        headings = ["task", "operator", ">trials", "winner", ">best", ">gain", "raced in"]
        if rows:
            print_table(table(headings, rows))
        if hidden := len(tasks) - len(rows):
            say(f"Not shown: {counted(hidden, 'task')} of formats that are no longer in force.")
        for region in summary.regions:
            if (region.machine, region.target, region.threads) == (machine, target, threads):
                say(f"In {region.model}, the region {region.title!r} runs {region.alternative}.")
        for task in tasks:
            for failure in task.failures:
                say_lines(f"{task.id}: {failure.count} {failure.kind}, such as: {failure.example}")
    if summary.budgets:
        print()
        budgets = [
            (
                f"{x.model} ({str(x.content_hash)[:12]})",
                f"{x.machine}, {platform_name(x.target, x.threads, is_for_gpu(x.target))}",
                *(f"{x.max_error:g}", f"{x.error:.2g}", layers_in_formats(x.formats)),
            )
            for x in summary.budgets
        ]
        print_table(table(["model", "machine", ">max error", ">error", "layers"], budgets))


def export(
    log: Log,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: stdout.")] = None,
    best: Annotated[bool, Option("--best", help="Only what `compile` needs.")] = False,
) -> None:
    """Write a log as JSON Lines."""
    from tilewright.db import transfer
    from tilewright.db.address import log_address

    if output is None:
        sys.stdout.writelines(transfer.exported(log_address(log), best))
    else:
        say(f"Wrote {counted(transfer.export(log_address(log), output, best), 'row')} to {output}.")


def merge(
    logs: Annotated[list[str], Argument(help="Logs or exports.", show_default=False)],
    output: Destination,
    as_json: AsJson = False,
) -> None:
    """Add all that other logs hold to a log."""
    from tilewright.db import transfer
    from tilewright.db.address import log_address

    destination = log_address(output)
    added = transfer.merge(list(map(log_address, logs)), destination)
    if as_json:
        print_json({"log": str(destination), "added": added})
    elif nonzero := {table: count for table, count in added.items() if count}:
        each = ", ".join(f"{table} {count:,}" for table, count in nonzero.items())
        say(f"Added {counted(sum(nonzero.values()), 'row')} to {destination}: {each}.")
    else:
        say(f"Added nothing: {destination} has it all.")


def prune(
    log: Log,
    keep: Annotated[int, Option(help="Keep so many of each task's fastest trials.")] = 200,
    keep_days: Annotated[int, Option(help="Keep all trials of so many days.")] = 30,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old trials. What `compile` picks stays the same."""
    from tilewright.db import prune
    from tilewright.db.address import log_address

    result = prune.prune(log_address(log), keep, keep_days, dry_run)
    if as_json:
        print_json(result)
    else:
        done = "Would delete" if dry_run else "Deleted"
        say(f"{done} {counted(result.deleted, 'trial')}, which leaves {result.kept:,}.")


def upgrade(log: Log, as_json: AsJson = False) -> None:
    """Bring a log to this release's format. Earlier releases cannot open it afterwards."""
    from tilewright.db.address import log_address
    from tilewright.db.connection import Database

    with Database(log_address(log), "upgrade") as database:
        before, after = database.found, database.revision
    if as_json:
        print_json({"before": before, "after": after})
    elif before == after:
        say(f"{database.address} already has the newest format, {after}.")
    else:
        say(f"Upgraded {database.address} from the format {before} to {after}.")
