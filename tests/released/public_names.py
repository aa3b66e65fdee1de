"""Reads the names of the public API from a source tree, and the names that a program uses."""

import ast
import re

CPP_KEYWORDS = """auto bool char class const constexpr default delete double enum explicit friend
    inline int namespace nodiscard noexcept operator public requires sizeof static struct template
    typename using void TENSORWIRE_API""".split()  # noqa: SIM905 (a list would take a line a word)


def cpp_words(code):
    return set(re.findall(r"\b[A-Za-z_]\w*", re.sub(r'//.*|"[^"\n]*"', "", code)))


def cpp_names(source):
    """Every type, function, field, enumerator and constant of the public headers."""
    code = "".join(header.read_text() for header in source.glob("include/tensorwire/*.h"))
    for hidden in (
        r"(?s)namespace detail \{.*?\}  // namespace detail",
        r"(?m)//.*|^#.*|^ *template <.*>$|^ *requires\(.*",
        r"(?s)\n private:.*?\n\};",
        r"std(::\w+)+",
    ):
        code = re.sub(hidden, "", code)
    # Parameters, and then the bodies of functions, from the inside out.
    for nested in r"\([^()]*\)", r"@[^;{}]*\{[^{}]*\}":
        count = 1
        while count:
            code, count = re.subn(nested, "@", code)
    template_parameters = {"T", "Argument"}
    names = cpp_words(code) - {*CPP_KEYWORDS, *template_parameters}
    return {name for name in names if not name.endswith("_")}


def python_names(source):
    """Every exported class, its public attributes, and each keyword as "callable(keyword=)"."""
    package = source / "python/tensorwire"
    nodes = [node for file in package.glob("*.py*") for node in ast.parse(file.read_text()).body]
    (exported,) = (
        ast.literal_eval(node.value)
        for node in nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    names = set(exported)
    for file in package.glob("*.py*"):
        for node in ast.parse(file.read_text()).body:
            # The package's Context and Listener wrap the module's, and do not inherit from them.
            wrapped = file.suffix == ".pyi" and getattr(node, "name", "") in ("Context", "Listener")
            if isinstance(node, ast.ClassDef) and node.name in exported and not wrapped:
                names |= _members(node)
    return names


def _members(owner):
    names = set()
    for member in owner.body:
        if isinstance(member, ast.AnnAssign):
            names.add(member.target.id)
        elif isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            # Only the package makes these two.
            makes = member.name == "__init__" and owner.name not in ("Listener", "Pipe")
            name = owner.name if makes else member.name
            if not name.startswith("_") or name.startswith(("__dlpack", "__array")):
                keywords = [*member.args.args[1:], *member.args.kwonlyargs]
                names |= {name, *(f"{name}({keyword.arg}=)" for keyword in keywords)}
    return names


def python_uses(code):
    """In the form of `python_names`."""
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            names |= {f"{node.func.attr}({keyword.arg}=)" for keyword in node.keywords}
    return names
