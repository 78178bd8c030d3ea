"""Tell Hydra about the config folders, and list the options in them."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from stoker.core.project import conf_folders, current_project


class _ConfFolders(SearchPathPlugin):
    """Adds the folders of `conf_folders` before and after the project's, in their order.

    The key `hydra.searchpath` cannot do this, because it only appends folders.
    """

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        project, folders = current_project().conf, conf_folders()
        # Hydra also calls this plugin for any other Hydra application in the process.
        if not any(entry.path == str(project) for entry in search_path.get_path()):
            return
        at = folders.index(project)
        for folder in folders[:at]:
            search_path.prepend("stoker", f"file://{folder}", SearchPathQuery(provider="main"))
        for folder in folders[at + 1 :]:
            search_path.append("stoker", f"file://{folder}")


def config_dir() -> str:
    """Prepare Hydra to compose the current project's config, and return the folder to pass it."""
    Plugins.instance().register(_ConfFolders)
    project = current_project()
    project.make_importable()
    return str(project.conf)


def all_options() -> dict[str, list[Path]]:
    """Return the YAML files of each config group, without those that another file replaces."""
    files = {
        (path.parent.name, path.stem): path
        for folder in reversed(conf_folders())
        for path in folder.glob("*/[!_.]*.yaml")
    }
    groups: dict[str, list[Path]] = {}
    for (group, _), path in sorted(files.items()):
        groups.setdefault(group, []).append(path)
    return groups
