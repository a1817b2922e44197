"""All that Meshrunner takes from Hydra's private modules. Check each when the pin on hydra-core is raised."""

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser

__all__ = [
    "ConfigLoaderImpl",
    "ConfigRepository",
    "FileConfigSource",
    "Hydra",
    "create_config_search_path",
    "get_args_parser",
    "has_version_base",
    "header_of",
    "option_file",
]

header_of = FileConfigSource._get_header_dict
option_file = FileConfigSource._normalize_file_name


def has_version_base() -> bool:
    return version.getbase() is not version._UNSPECIFIED_
