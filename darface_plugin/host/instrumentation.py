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

The loop must have the host's structure:

    for epoch in range(start_epoch, cfg.num_epoch):
        loader.sampler.set_epoch(epoch)
        for index, (images, labels) in enumerate(loader):    # batch_loop
            ...
        if cfg.save_all_states:                              # save_block
            checkpoint = {...}
            torch.save(checkpoint, path)
"""

from __future__ import annotations

import ast
import copy
import linecache
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from darface_plugin.host.scripts import BYTE_ORDER_MARK, find_assigned_values, find_calls, get_called_name, parse_source

RUN_VARIABLE = "darface_run"

_REPEATABLE_CALLS = {"set_epoch", "isinstance", "hasattr", "len", "train", "print", "info", "format", "time"}
"""Calls that may precede the batch loop. A run that resumes within an epoch executes them a second time."""


def instrument_script(source: str, *, step_checkpoints: bool) -> ast.Module:
    """Return the syntax tree of `source`, a script with the three lines, with its calls redirected."""
    tree = parse_source(source)
    if step_checkpoints:
        _insert_step_checkpoints(find_epoch_loop(tree))
    for call in find_calls(tree):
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


class UnsupportedLoopError(Exception):
    """The script cannot save within an epoch. The message gives the reason."""


class EpochLoop(NamedTuple):
    """Nodes of the script's syntax tree."""

    epoch_loop: ast.For
    batch_loop: ast.For
    loader_name: str
    enumerate_call: ast.Call | None
    save_block: ast.If


def find_epoch_loop(tree: ast.Module) -> EpochLoop:
    """Return the training loop of a script that has the three lines, or raise UnsupportedLoopError."""
    candidates = []
    for node in ast.walk(tree):
        if isinstance(node, ast.For):
            inner_loops = [child for child in node.body if isinstance(child, ast.For)]
            candidates += [(node, inner_loop) for inner_loop in inner_loops if find_calls(inner_loop, "augment")]
    if len(candidates) != 1:
        raise UnsupportedLoopError("the script does not have exactly one batch loop directly inside an epoch loop")
    epoch_loop, batch_loop = candidates[0]
    batch_loop_index = epoch_loop.body.index(batch_loop)

    loader_name, enumerate_call = _find_loader(tree, batch_loop)
    _check_epoch_setup(epoch_loop.body[:batch_loop_index], batch_loop)
    save_block = _find_save_block(epoch_loop.body[batch_loop_index + 1 :])
    loop = EpochLoop(epoch_loop, batch_loop, loader_name, enumerate_call, save_block)
    _check_save_block_variables(tree, loop)
    return loop


def _find_loader(tree: ast.Module, batch_loop: ast.For) -> tuple[str, ast.Call | None]:
    """Return the variable that the loop iterates over, and the call of `enumerate` around it, if any."""
    iterable = batch_loop.iter
    enumerate_call = None
    while isinstance(iterable, ast.Call) and iterable.args:
        if get_called_name(iterable) == "enumerate" and enumerate_call is None:
            enumerate_call = iterable
        elif get_called_name(iterable) not in ("tqdm", "tqdm.tqdm"):
            break
        iterable = iterable.args[0]

    loader_name = ast.unparse(iterable)
    values = find_assigned_values(tree, loader_name)
    if len(values) != 1 or not get_called_name(values[0]).endswith("get_dataloader"):
        raise UnsupportedLoopError(f"the script iterates over `{loader_name}`, not over the result of get_dataloader")
    return loader_name, enumerate_call


def _check_epoch_setup(statements: list[ast.stmt], batch_loop: ast.For) -> None:
    """Check that executing `statements` twice in one epoch has the same effect as executing them once."""
    step_variables = _find_variables([batch_loop], ast.Store)
    for statement in statements:
        for node in ast.walk(statement):
            function_name = get_called_name(node).rpartition(".")[2]
            has_side_effect = isinstance(node, ast.AugAssign) or function_name not in {"", *_REPEATABLE_CALLS}
            resets_step_variable = isinstance(node, ast.Assign) and _find_variables([node], ast.Store) & step_variables
            if has_side_effect or resets_step_variable:
                raise UnsupportedLoopError(f"a resume within an epoch would execute `{ast.unparse(node)}` again")


def _find_save_block(statements: list[ast.stmt]) -> ast.If:
    """Return the `if cfg.save_all_states` that only assigns variables and then calls `torch.save`."""
    for statement in statements:
        if isinstance(statement, ast.If) and getattr(statement.test, "attr", "") == "save_all_states":
            *assignments, last_statement = statement.body
            ends_with_save = isinstance(last_statement, ast.Expr) and (
                get_called_name(last_statement.value) == "torch.save"
            )
            if ends_with_save and all(isinstance(node, (ast.Assign, ast.AnnAssign)) for node in assignments):
                return statement
    raise UnsupportedLoopError(
        "the script's epoch does not end with an `if cfg.save_all_states` that only builds a dict and calls torch.save"
    )


def _check_save_block_variables(tree: ast.Module, loop: EpochLoop) -> None:
    """Check that the save block can also run at the start of any step."""
    earlier_nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    earlier_nodes = [node for node in earlier_nodes if node.lineno <= loop.epoch_loop.lineno]
    block_variables = _find_variables(loop.save_block.body, ast.Store)
    defined_variables = _find_variables(earlier_nodes, ast.Store) | block_variables
    epoch_variables = _find_variables(loop.epoch_loop.body, ast.Store) - defined_variables
    undefined_variables = _find_variables(loop.save_block.body, ast.Load) & epoch_variables
    overwritten_variables = block_variables & _find_variables([loop.batch_loop], ast.Load)
    if conflicts := undefined_variables | overwritten_variables:
        raise UnsupportedLoopError(f"the script's checkpoint uses `{min(conflicts)}`, which belongs to its loop")


def _find_variables(roots: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    """Return the variables that are read (`ast.Load`) or assigned (`ast.Store`) under `roots`."""
    nodes = [node for root in roots for node in ast.walk(root)]
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}
