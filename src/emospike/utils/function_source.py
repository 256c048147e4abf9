"""Read a function's source, and find what it refers to, for `compute_code_digest`."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple


class SourceUnavailableError(Exception):
    """A function has no source, or its file was edited after it was loaded."""


class FunctionSource(NamedTuple):
    """The `text` of a function, with its decorators, and what that text refers to."""

    text: str
    # The names of the globals and attributes that it accesses.
    names: list[str]
    # The modules that it imports, with leading dots if relative. `from a import b` gives both `a.b` and `a`.
    imports: list[str]
    strings: list[str]


@lru_cache(maxsize=4096)
def read_function_source(code: CodeType) -> FunctionSource:
    """Return the lines of a file or notebook cell that `code` was compiled from, or raise `SourceUnavailableError`."""
    linecache.checkcache(code.co_filename)
    file_lines = linecache.getlines(code.co_filename)
    file_text = "".join(file_lines)
    if not _is_compiled_from(code, file_text):
        raise SourceUnavailableError(code.co_qualname)

    scopes = [code, *_iterate_nested_code(code)]
    first_line = code.co_firstlineno
    last_line = max(end_line or 0 for scope in scopes for _, end_line, _, _ in scope.co_positions())
    text = "".join(file_lines[first_line - 1 : last_line])
    return FunctionSource(
        text=text,
        names=list(dict.fromkeys(name for scope in scopes for name in scope.co_names)),
        imports=list(_iterate_imports(file_text, range(first_line, last_line + 1))) if "import" in text else [],
        strings=[constant for scope in scopes for constant in scope.co_consts if isinstance(constant, str)],
    )


def _is_compiled_from(code: CodeType, file_text: str) -> bool:
    """Return whether compiling `file_text` gives `code`, and no other function with the same name and first line.

    Without this check, the results of the loaded code would be cached under the key of a later edit.
    """
    for compile_functions in (_compile_module, _compile_each_statement):
        try:
            functions = compile_functions(file_text)
        except (SyntaxError, ValueError):
            return False
        location = code.co_name, code.co_firstlineno
        if [other for other in functions if (other.co_name, other.co_firstlineno) == location] == [code]:
            return True
    return False


@lru_cache(maxsize=256)
def _compile_module(file_text: str) -> list[CodeType]:
    return list(_iterate_nested_code(compile(file_text, "", "exec", dont_inherit=True)))


@lru_cache(maxsize=16)
def _compile_each_statement(file_text: str) -> list[CodeType]:
    """Compile as IPython does, which gives other code than `_compile_module` for a call of an imported name."""
    modules = [ast.Module([statement], []) for statement in ast.parse(file_text).body]
    module_codes = [compile(module, "", "exec", dont_inherit=True) for module in modules]
    return [code for module_code in module_codes for code in _iterate_nested_code(module_code)]


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of the functions, classes and generator expressions that `code` defines, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _iterate_nested_code(constant)


def _iterate_imports(file_text: str, line_numbers: range) -> Iterator[str]:
    """Yield the module names in the import statements of `file_text` that start on one of `line_numbers`."""
    statements = ast.parse(file_text).body
    enclosing_statement = next(node for node in statements if (node.end_lineno or 0) >= line_numbers[-1])
    for node in ast.walk(enclosing_statement):
        if isinstance(node, ast.Import) and node.lineno in line_numbers:
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.lineno in line_numbers:
            module_name = "." * node.level + (node.module or "")
            prefix = f"{module_name}." if node.module else module_name
            yield from (prefix + alias.name for alias in node.names)
            yield module_name
