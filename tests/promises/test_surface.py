"""Snapshots of everything that a program can rely on, a line for each fact.

A line that disappears breaks a released program. A new line is a new promise: record it with
`UPDATE_SNAPSHOTS=1`, which adds lines and never removes one.
"""

import html
import importlib
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SNAPSHOTS = Path(__file__).parent / "snapshots"
GOLDEN = ROOT / "crates/weighbridge/tests/golden/0.1.0"


def hold(name, lines):
    path = SNAPSHOTS / f"{name}.txt"
    promised, present = set(path.read_text().splitlines()), set(lines)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        promised |= present
        path.write_text("".join(f"{line}\n" for line in sorted(promised)))
    assert sorted(promised - present) == [], "these were promised, and are gone or changed"
    assert sorted(present - promised) == [], "these are new: see this module's first lines"


def plain(markup):
    """The text of a piece of rustdoc's HTML, on one line and without parameter names."""
    markup = re.sub(r'<div class="(where|code-attribute)">|</div>', " ", markup)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    text = text.replace("( ", "(").replace(", )", ")").removesuffix(" ⓘ")
    return re.sub(r"(\(|, )(mut )?[a-z_0-9]+: ", r"\1", text) if "fn " in text else text


def rust_facts(page):
    declaration = re.search(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)[1]
    head, _, body = plain(declaration).partition(" {")
    is_literal = " struct " in head and not re.search("non_exhaustive|private", head + body)
    is_closed = is_literal or (" enum " in head and "non_exhaustive" not in head)
    # Where a program can list every field or variant, one more breaks it.
    yield f"{head} {{{body}" if is_closed and body else head
    for field in re.findall(
        r'id="(?:structfield|variant\.\w+\.field)[^>]*>.*?(<code>.*?</code>)', page
    ):
        yield plain(field)
    for section in re.split(r'(?=<h2 id="[\w-]+" class="[^"]*section-header)', page)[1:]:
        kind = section.split('"')[1]
        own = kind in ("implementations", "required-methods", "provided-methods")
        pattern = (
            r'<h4 class="code-header">(.*?)</h4>' if own else r'<h3 class="code-header">(.*?)</h3>'
        )
        facts = [plain(header) for header in re.findall(pattern, section, re.S)]
        if own or kind in ("variants", "trait-implementations"):
            yield from (fact for fact in facts if "StructuralPartialEq" not in fact)
        elif kind == "synthetic-implementations":
            yield from (fact for fact in facts if re.search(r" (Send|Sync) for", fact))


def test_the_rust_api():
    command = ["cargo", "doc", "-q", "--locked", "--no-deps", "-p", "weighbridge", "--all-features"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"RUSTDOCFLAGS": "-D warnings"}, check=True)
    pages = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "doc/weighbridge"
    items = re.findall(
        r'<li><a href="([^"#]+\.html)">([\w:]+)</a>', (pages / "all.html").read_text()
    )
    facts = [
        f"{name}: {fact}" for at, name in items for fact in rust_facts((pages / at).read_text())
    ]
    hold("rust", facts)


def is_promised(member, value):
    """Public names, and the methods behind operators, but not those that dataclasses generate."""
    is_written = inspect.isfunction(value) and "/weighbridge/" in value.__code__.co_filename
    return not member.startswith("_") or (member.endswith("__") and is_written)


def python_facts(name, thing):
    yield name
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            at = f" at {place}" if parameter.kind <= parameter.VAR_POSITIONAL else ""
            if parameter.name not in ("self", "cls"):
                yield f"{name} takes {parameter.replace(annotation=parameter.empty)}{at}"
    for owner in thing.__mro__[:-1] if inspect.isclass(thing) else []:
        if owner is not thing and not owner.__name__.startswith("_"):
            yield f"{name} extends {owner.__name__}"
        if owner.__module__.startswith("weighbridge"):
            members = dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
            for member, value in members.items():
                value = getattr(value, "__func__", value)
                if is_promised(member, value):
                    yield from python_facts(f"{name}.{member}", value)


def test_the_python_api():
    package = importlib.import_module("weighbridge")
    files = Path(package.__file__).parent.glob("[!_]*.py")
    modules = [package, *(importlib.import_module(f"weighbridge.{file.stem}") for file in files)]
    names = [(module, name) for module in modules for name in module.__all__]
    hold("python", [f for m, n in names for f in python_facts(f"{m.__name__}.{n}", getattr(m, n))])


def test_the_commands_and_flags(weigh):
    listing = weigh("-h").stdout.decode().split("Commands:\n")[1].split("\n\n")[0]
    facts = []
    for command in {line.split()[0] for line in listing.splitlines()} - {"help"}:
        text = weigh(command, "-h").stdout.decode()
        facts.append(re.search("Usage: (.*)", text)[1])
        for flag, about in re.findall(r"^ +((?:-\w, )?--\S+(?: <\S+>)?)\s+(.*)", text, re.M):
            default = re.search(r" \[default: .*\]", about)
            facts.append(f"weigh {command} {flag}{default[0] if default else ''}")
    hold("flags", facts)


# Each runs in a copy of the golden files.
REPORTS = """
info mapped-q4_0.gguf
info folder
ls wrapped.hrry
ls sharded.zt
id plain.zt
meta keys.gguf
meta keys.gguf numbers
stats checkpoint
verify plain.zt
verify plain.gguf
verify contents.txt
diff folder folder
diff folder mapped-q4_0.gguf
diff keys.gguf overlay.zt
convert folder out.gguf --quant q4_k_m
convert folder out.zt --dry-run
convert folder {quant}.gguf --quant q8_0,q4_k_m
convert folder shared.gguf --max-shard-size 12000 --worker 1/1
convert folder shared.gguf --max-shard-size 12000 --finish
upgrade --input old.trit --output new.trit
export-gguf --from-gguf split-00001-of-00002.gguf --out exported.gguf --dtype q8_0
export-gguf --from-gguf plain.gguf --ptqtp --dry-run
ls missing.gguf
""".strip().splitlines()


def shapes(value, path):
    """Each place in a JSON value, with the type there."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from shapes(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from shapes(item, f"{path}[]")
    yield f"{path or '.'} {type(value).__name__}"


def test_the_json_and_exit_codes(weigh, fixtures, tmp_path):
    home, facts = shutil.copytree(GOLDEN, tmp_path / "files"), []
    shutil.copy(fixtures / "trit/model_v0.trit", home / "old.trit")
    for line in REPORTS:
        command = [weigh.path, *shlex.split(line), "--json"]
        done = subprocess.run(command, cwd=home, capture_output=True, check=False)
        facts.append(f"{line}: exits with {done.returncode}")
        if done.stdout:
            facts += [f"{line.split()[0]} {shape}" for shape in shapes(json.loads(done.stdout), "")]
    hold("json", facts)
