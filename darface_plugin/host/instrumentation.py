"""Rewriting the training script in memory, so that it calls the Run in its global `darface_run`.

    DArFace.attach(...)      darface_run.attach_plugin(...)
    darface.augment(...)     darface_run.augment_batch(darface, ...)
    torch.load(...)          darface_run.checkpointer.load_checkpoint(...)

For checkpoints within an epoch, the batch loop also gets a copy of the script's own save block:

    darface_run.step_checkpointer.start_epoch(loader)
    for index, batch in enumerate(loader, darface_run.checkpointer.start_batch):
        if darface_run.step_checkpointer.start_step():
            checkpoint = {...}
            darface_run.step_checkpointer.save_checkpoint(checkpoint, path)
        ...

The nodes keep their line numbers, so a traceback shows the script with its three lines.
"""

from __future__ import annotations

import ast
import copy
import linecache
from pathlib import Path
from typing import Any

from darface_plugin.host.epoch_loop import EpochLoop, find_epoch_loop, get_called_name
from darface_plugin.host.scripts import BYTE_ORDER_MARK, parse_source

RUN_VARIABLE = "darface_run"


def instrument_script(source: str, *, step_checkpoints: bool) -> ast.Module:
    """Return the syntax tree of `source`, a script with the three lines, with its calls redirected."""
    tree = parse_source(source)
    if step_checkpoints:
        _insert_step_checkpoints(find_epoch_loop(tree))
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        called_name = get_called_name(call)
        if called_name.endswith("DArFace.attach"):
            call.func = _make_run_expression("attach_plugin", call.func)
        elif isinstance(call.func, ast.Attribute) and call.func.attr == "augment":
            call.args.insert(0, call.func.value)
            call.func = _make_run_expression("augment_batch", call.func)
        elif called_name == "torch.load":
            call.func = _make_run_expression("checkpointer.load_checkpoint", call.func)
    return ast.fix_missing_locations(tree)


def execute_script(tree: ast.Module, source: str, script: Path, run: object) -> None:
    """Execute `tree`, the instrumented `source`, as the main module in place of the file `script`."""
    lines = source.removeprefix(BYTE_ORDER_MARK).splitlines(keepends=True)
    linecache.cache[str(script)] = (len(source), None, lines, str(script))
    code = compile(tree, script, "exec", dont_inherit=True)
    exec(code, {"__name__": "__main__", "__file__": str(script), RUN_VARIABLE: run})


def _insert_step_checkpoints(loop: EpochLoop) -> None:
    batch_loop = loop.batch_loop
    start_epoch = _make_run_expression(f"step_checkpointer.start_epoch({loop.loader_name})", batch_loop.iter)
    statements = loop.epoch_loop.body
    statements.insert(statements.index(batch_loop), ast.copy_location(ast.Expr(start_epoch), batch_loop.iter))

    if call := loop.enumerate_call:
        # The index must count the skipped batches, since a script may use it for gradient accumulation.
        start = _make_run_expression("checkpointer.start_batch", call)
        for script_start in [*call.args[1:], *(keyword.value for keyword in call.keywords)]:
            start = ast.BinOp(script_start, ast.Add(), start)
        call.args = [call.args[0], start]
        call.keywords = []

    save_block: Any = copy.deepcopy(loop.save_block)
    save_block.test = _make_run_expression("step_checkpointer.start_step()", save_block.test)
    save_block.orelse = []
    save_call = save_block.body[-1].value
    save_call.func = _make_run_expression("step_checkpointer.save_checkpoint", save_call.func)
    batch_loop.body.insert(0, save_block)


def _make_run_expression(attribute: str, location: ast.AST) -> ast.expr:
    """Parse `darface_run.ATTRIBUTE`, and give it the source position of `location`."""
    expression = ast.parse(f"{RUN_VARIABLE}.{attribute}", mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, location)
    return expression
