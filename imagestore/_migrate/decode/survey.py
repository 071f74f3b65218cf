"""A look over all the sources before any is decoded, for what no single file can say about its labels."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from imagestore._base.errors import SourceError
from imagestore._migrate.common import columns, limits
from imagestore._migrate.common.folder_rule import Folders, member_folders
from imagestore._migrate.common.options import Options
from imagestore._migrate.common.types import Source
from imagestore._migrate.common.vocabulary import IMAGE_SUFFIXES, TEXT_FILE
from imagestore._migrate.decode.containers.member_names import member_names
from imagestore._migrate.decode.label_files import read_label_file
from imagestore._migrate.find.names import is_clutter
from imagestore._migrate.find.sources import escape_path
from imagestore._migrate.label.join import FILE_NAME, LabelTable
from imagestore._migrate.pair.doubtful_masks import MASK_ADVICE

_METADATA_NAMES = frozenset({"metadata.csv", "metadata.jsonl", "metadata.parquet"})  # These are Hugging Face's.
# Names are only a hint here. A folder of text files is no class, and there is no need to open a million pickles.
_NOT_ARCHIVES = (*IMAGE_SUFFIXES, ".pkl", ".pickle", ".npy", ".npz", ".pt", ".pth", ".parquet", ".h5")


@dataclass
class Survey:
    # This maps the folders above each image, as `Source.folders` has them, to all the parts of their absolute path.
    tree: dict[Folders, Folders] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)  # These are the names of the folders, if several were given.
    metadata: dict[str, LabelTable] = field(default_factory=dict)  # These tables label the images beside them.
    # Every image that has companions lies in folders of these names, and no companion does. It is None without any.
    image_folders: set[str] | None = None
    size: int = 0


def survey_sources(
    sources: Iterable[Source],
    given: Sequence[str | os.PathLike[str]],
    options: Options,
    is_migrated: Callable[[Source], bool] = lambda source: False,
) -> Survey:
    """Survey the sources that the paths in `given` lead to. An archive is not opened if `is_migrated` says so."""
    survey = Survey()
    if len(given) > 1:
        survey.roots = [escape_path(os.path.basename(os.path.realpath(path))) for path in given if os.path.isdir(path)]
    for source in sources:
        name = source.name.rpartition("/")[2].lower()
        if name in _METADATA_NAMES and (table := _read_metadata(source, options)):
            survey.metadata[source.path] = table
            continue
        survey.size += max(source.size, 0)
        for _, file in source.companions:
            own = set(source.folders).difference(escape_path(file.path).split(os.sep))
            survey.image_folders = own if survey.image_folders is None else survey.image_folders & own
        inner: Iterable[Folders] = [()]
        if not name.endswith(_NOT_ARCHIVES):
            inner = [] if TEXT_FILE.search(name) else _folders_in_file(source, options, is_migrated)
        for folders in inner:
            if (path := source.folders + folders) not in survey.tree:
                survey.tree[path] = (*escape_path(source.path).split(os.sep)[:-1], *folders)
    for table in survey.metadata.values() if survey.image_folders is None else ():
        for header in table.headers:
            # Hugging Face names a row's further images so.
            if header.endswith(f"_{FILE_NAME}") and options.images != "*" and _names_files(table, header):
                table.findings.leave_out(f"the files in its column {header!r} are not paired ({MASK_ADVICE})")
    return survey


def _read_metadata(source: Source, options: Options) -> LabelTable | None:
    """The table, if it names files beside it. Any other file stays a source, and so is reported like one."""
    try:
        table = read_label_file(source.path, options) if source.size > 0 and not source.is_folder else None
    except SourceError:
        return None
    if table is None or FILE_NAME not in table.headers:
        return None
    if any(columns.is_binary(values.type) for values in (table.table or {}).values()):
        return None  # It may hold the images themselves.
    table.folder, table.is_metadata = os.path.dirname(source.path), True
    return table if _names_files(table, FILE_NAME) else None


def _names_files(table: LabelTable, header: str) -> bool:
    names = table.texts()[table.headers.index(header)]
    paths = () if names is None else pc.replace_substring(names.drop_null(), "\\", "/")
    return any(os.path.isfile(os.path.join(os.path.dirname(table.path), path.as_py())) for path in paths)


def _folders_in_file(source: Source, options: Options, is_migrated: Callable[[Source], bool]) -> list[Folders]:
    """The folders inside an archive. Any other file lies in no further folder."""
    if source.size <= 0 or source.is_folder:
        return [()]
    found: dict[Folders, None] = {}
    limit = None if options.trust else limits.expanded_limit(source.size)
    # Whatever is wrong with the file is reported when it is decoded.
    with contextlib.suppress(Exception), open(source.path, "rb") as file:
        for number, member in enumerate(member_names(file, limit)):
            if number == 0 and member and is_migrated(source):
                return []
            *parents, name = member.split("/")
            if not TEXT_FILE.search(name) and not any(map(is_clutter, (*parents, name))):
                found[member_folders(member)] = None
    return list(found)
