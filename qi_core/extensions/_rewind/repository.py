"""Asking git which files differ from its index, without changing anything under .git.

Every path here is relative to the workspace's root, which may be a subfolder of the repository.
"""

import asyncio
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from qi_core import Workspace
from qi_core.errors import WorkspaceError
from qi_core.extensions._rewind.files import decode, run_script
from qi_core.extensions._shared.git import Git

_SUBMODULE = "160000"

# In the output of each script, a NUL, a slash and a NUL end a section. No path starts with a slash.
_END_OF_SECTION = "\0/\0"
_STATUS_SCRIPT = r"""
git rev-parse --is-inside-work-tree --show-prefix
printf '\000/\000'
git config --bool --get-regexp '^core\.(filemode|symlinks|ignorecase|sparsecheckout)$' || :
printf '\000/\000'
git symbolic-ref -q HEAD || :
git rev-parse -q --verify HEAD || :
printf '\000/\000'
git rev-list --walk-reflogs refs/stash -- 2>/dev/null || :
printf '\000/\000'
git status --porcelain -z --no-renames --untracked-files=all --ignored=matching \
  --ignore-submodules=all -- .
"""
_INDEX_SCRIPT = r"""
index=$(git rev-parse --git-path index)
version=$(git rev-parse --show-prefix)
if [ -e "$index" ]; then version=$version$(git hash-object --no-filters -- "$index"); fi
printf '%s\000/\000' "$version"
if [ "$2" ]; then git ls-files -z --others --directory --exclude-standard; fi
printf '\000/\000'
if [ "$version" = "$1" ]; then exit; fi
git ls-files -z --stage -v --debug
printf '\000/\000'
git ls-files -z -- . ':(exclude,attr:!filter !ident !working-tree-encoding)'
"""
"""Lists the index unless its version is `$1`, and the untracked folders if `$2` is not empty."""
_STASH_SCRIPT = r"""
for commit; do
  git diff-tree -r -z --name-only --relative "$commit^" "$commit" -- || :
  git ls-tree -r -z --name-only "$commit^3" 2>/dev/null || :
  printf '\000/\000'
done
"""
"""Lists the files of each stash entry. The third parent, if there is one, has the untracked."""
_INDEX_LINE = re.compile(r"(.) (.{6}) ([^ ]+) .\t([^\0]+)\0.*\n.*\n.*\n.*\n  size: (\d+).*\n")
_EMPTY_BLOBS = {hashlib.new(name, b"blob 0\0").hexdigest() for name in ("sha1", "sha256")}


class IndexEntry(NamedTuple):
    """What git's index has for a file."""

    mode: str
    blob_id: str
    size: int
    """The size of the file itself, which differs from the blob's if git converts line endings."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Index:
    """The files that git tracks."""

    version: str
    """A text that changes whenever the index does."""
    entries: Mapping[str, IndexEntry]
    unchecked: Sequence[str]
    """The files whose entries say nothing of their bytes, such as those assumed to be unchanged."""
    skipped: Sequence[str]
    """The files that are marked `skip-worktree`, which git does not look at either."""
    filtered: frozenset[str]
    """The files whose blobs are made by a filter, such as Git LFS, or by a change of encoding."""
    submodules: Sequence[str]


@attrs.define(kw_only=True, eq=False, repr=False)
class Status:
    """The state of a repository's files at one moment. A folder's path has no last slash."""

    git: Git
    settings: Mapping[str, bool]
    """Some of the repository's settings, by their names in lower case."""
    refs: str
    """A text that changes with the current branch and its commit."""
    stash: Sequence[str]
    """The commits of the stash's entries."""
    index: Index
    untracked_folders: Sequence[str]
    """The outermost folders that have no tracked file. They may be empty."""
    modified: list[str] = attrs.Factory(list)
    deleted: list[str] = attrs.Factory(list)
    staged: list[str] = attrs.Factory(list)
    untracked: list[str] = attrs.Factory(list)
    ignored: list[str] = attrs.Factory(list)
    repositories: list[str] = attrs.Factory(list)
    """The submodules, and the other folders that are repositories of their own."""


async def read_status(workspace: Workspace, known: Index | None, *, folders: bool) -> Status:
    """Return the status of the workspace's files, in two round trips.

    Args:
        known: An index that was read earlier. It is used again if the repository still has it.
        folders: Whether to find `untracked_folders`.

    Raises:
        WorkspaceError: The workspace is not in a repository, or git failed.
    """
    git = await Git.at(workspace, user_filters=False)
    try:
        async with asyncio.TaskGroup() as tasks:
            status_task = tasks.create_task(_sections(workspace, git, _STATUS_SCRIPT))
            index_task = tasks.create_task(_read_index(workspace, git, known, folders))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    place, settings, refs, stash, lines = status_task.result()
    is_inside, _, prefix = place.removesuffix("\n").partition("\n")
    if is_inside != "true":
        raise WorkspaceError("not a git repository")
    index, untracked_folders = index_task.result()
    pairs = (line.partition(" ") for line in settings.splitlines())
    status = Status(
        git=git,
        settings={name: value == "true" for name, _, value in pairs},
        refs=refs,
        stash=stash.split(),
        index=index,
        untracked_folders=untracked_folders,
        repositories=list(index.submodules),
    )
    for line in lines.split("\0")[:-1]:
        code, path = line[:2], line[3:]
        if prefix.startswith(path) and path.endswith("/"):
            raise WorkspaceError("git ignores the workspace's folder")
        _paths_with_code(status, code, path).append(path.removeprefix(prefix).removesuffix("/"))
    return status


def _paths_with_code(status: Status, code: str, path: str) -> list[str]:
    """Return the list for a path to which `git status` gives these two letters."""
    if code == "!!":
        return status.ignored
    if code == "??":
        return status.repositories if path.endswith("/") else status.untracked
    if code[1] == " ":
        return status.staged
    is_unmerged = code[0] in "UD"
    return status.deleted if code[1] == "D" and not is_unmerged else status.modified


async def _sections(workspace: Workspace, git: Git, script: str, *arguments: str) -> list[str]:
    result = await run_script(workspace, f"{git.preamble}set -e{script}", *arguments, env=git.env)
    return decode(result.output).split(_END_OF_SECTION)


async def _read_index(
    workspace: Workspace, git: Git, known: Index | None, folders: bool
) -> tuple[Index, list[str]]:
    """Return the index, and the untracked folders if they are wanted."""
    arguments = known.version if known else "none", "folders" if folders else ""
    version, untracked, *listings = await _sections(workspace, git, _INDEX_SCRIPT, *arguments)
    untracked_folders = [path[:-1] for path in untracked.split("\0") if path.endswith("/")]
    if known and version == known.version:
        return known, untracked_folders
    return await asyncio.to_thread(_parse_index, version, *listings), untracked_folders


def _parse_index(version: str, listing: str, filtered: str) -> Index:
    entries, unchecked, skipped, submodules = {}, [], [], []
    lines = _INDEX_LINE.findall(listing)
    if len(lines) != listing.count("\0"):
        raise WorkspaceError("this version of git lists its index in an unknown form")
    for tag, mode, blob_id, path, size in lines:
        if mode == _SUBMODULE:
            submodules.append(path)
            continue
        entries[path] = IndexEntry(mode, blob_id, int(size))
        if tag in "Ss":
            skipped.append(path)
        elif tag != "H" or (size == "0" and blob_id not in _EMPTY_BLOBS):
            unchecked.append(path)
    return Index(
        version=version,
        entries=entries,
        unchecked=unchecked,
        skipped=skipped,
        filtered=frozenset(filtered.split("\0")),
        submodules=submodules,
    )


async def stashed_files(workspace: Workspace, git: Git, commits: Sequence[str]) -> dict[str, str]:
    """Return the paths of the files in some stash entries, each with the commit of one of them."""
    if not commits:
        return {}
    sections = await _sections(workspace, git, _STASH_SCRIPT, *commits)
    pairs = zip(commits, sections, strict=False)
    return {path: commit for commit, paths in pairs for path in paths.split("\0")}


async def read_blob(workspace: Workspace, id: str) -> bytes:
    """Return the content of a blob, or raise WorkspaceError if git does not have it."""
    git = await Git.at(workspace, user_filters=False)
    return (await run_script(workspace, 'git cat-file blob -- "$1"', id, env=git.env)).output


def blob_id(data: bytes, like: str) -> str:
    """Return the id of a blob, in the kind of hash that another id has."""
    name = "sha1" if len(like) == 40 else "sha256"
    return hashlib.new(name, b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def is_content_of(entry: IndexEntry, data: bytes) -> bool:
    """Return True if a file still has the content that an entry was made from."""
    if len(data) != entry.size:
        return False
    versions = {data, data.replace(b"\r\n", b"\n")}
    return any(blob_id(version, entry.blob_id) == entry.blob_id for version in versions)


async def read_tracked(
    workspace: Workspace, git: Git, entries: Mapping[str, IndexEntry]
) -> dict[str, bytes]:
    """Return, by path, the bytes that unfiltered files had while they matched their entries.

    A path is left out if its blob is gone, or if its line endings were mixed and git changed them.
    """
    if not entries:
        return {}
    ids = "".join(f"{entry.blob_id}\n" for entry in entries.values()).encode()
    output, _ = await run_script(workspace, "git cat-file --batch", env=git.env, input=ids)
    return await asyncio.to_thread(_parse_blobs, output, entries)


def _parse_blobs(output: bytes, entries: Mapping[str, IndexEntry]) -> dict[str, bytes]:
    contents = {}
    position = 0
    for path, entry in entries.items():
        line_end = output.find(b"\n", position)
        size = output[position:line_end].rpartition(b" ")[2]
        position = line_end + 1
        if not size.isdigit():
            continue
        blob = output[position : position + int(size)]
        position += len(blob) + 1
        # Git only ever takes carriage returns out, so the file's size shows whether it did.
        data = blob if len(blob) == entry.size else blob.replace(b"\n", b"\r\n")
        if is_content_of(entry, data):
            contents[path] = data
    return contents
