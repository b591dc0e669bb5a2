"""Writes and reads whole folders of small files."""

import re


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    return {str(e.relative_to(folder)): e.read_bytes() for e in folder.rglob("*") if e.is_file()}


def beside_the_model(folder):
    of_the_export = re.compile(r"config\.json|model.*\.safetensors.*|\.export\.(json|lock)")
    return {name: e for name, e in contents(folder).items() if not of_the_export.fullmatch(name)}
