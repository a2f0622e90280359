"""Fetches a pinned agent into the cache, once, as a folder that sandboxes can mount."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path

from orchestrator.agents.vendors.adapter import Adapter, npm_platform
from orchestrator.errors import OrchestratorError
from orchestrator.units import one_line
from sandboxes.backend import BUNDLE_MOUNT, Platform, this_platform
from sandboxes.toolkit import cache_folder

# npm's hashes of the tested versions, so that no registry or mirror can put other bytes in their place.
_PINNED: dict[str, str] = json.loads(resources.files(__package__).joinpath("integrity.json").read_text())
_NPM_TIMEOUT_S = 1800
_CONDA_PLATFORMS = {
    Platform("linux", "amd64"): "linux-64",
    Platform("linux", "arm64"): "linux-aarch64",
    Platform("darwin", "amd64"): "osx-64",
    Platform("darwin", "arm64"): "osx-arm64",
}
_OLDEST_SYSTEMS = {"linux": {"__glibc": "2.28", "__linux": "4.18"}, "darwin": {"__osx": "13"}}


class CannotFetch(OrchestratorError):
    pass


@dataclass(frozen=True)
class Bundle:
    folder: Path
    platform: Platform
    sha256: str  # of every path, mode and byte in the folder
    packages: dict[str, str]  # the registry's hash of each, by name@version


class Bundles:
    """Each is checked against its hash when this process first uses it."""

    def __init__(self) -> None:
        self._checked: dict[tuple[str, str, Platform], Bundle] = {}
        self._lock = asyncio.Lock()

    async def ensure(self, adapter: Adapter, version: str, platform: Platform) -> Bundle:
        if (key := (adapter.name, version, platform)) not in self._checked:
            async with self._lock:
                if key not in self._checked:
                    self._checked[key] = await asyncio.to_thread(ensure_bundle, adapter, version, platform)
        return self._checked[key]


def bundle_home(adapter: Adapter, version: str, platform: Platform) -> Path:
    return cache_folder() / "agents" / f"{adapter.name}-{version}-{platform.system}-{platform.architecture}"


def ensure_bundle(adapter: Adapter, version: str, platform: Platform) -> Bundle:
    what = f"{adapter.name}@{version} for {platform.system}/{platform.architecture}"
    if platform not in _CONDA_PLATFORMS:
        raise CannotFetch(f"there is no build of {what}")
    home = bundle_home(adapter, version, platform)
    try:
        if not home.exists():
            _fetch_once(adapter, version, platform, home)
        noted = json.loads((home / "manifest.json").read_text())
        bundle = Bundle(home / noted["folder"], platform, noted["sha256"], noted["packages"])
        if _tree_hash(bundle.folder) != bundle.sha256:
            raise ValueError("it has changed since it was fetched")
    except CannotFetch as error:
        raise CannotFetch(f"cannot fetch {what}: {error}") from None
    except (OSError, ValueError, KeyError) as error:
        raise CannotFetch(f"cannot use {what}: {error}. Remove {home}, and run the command again") from None
    return bundle


def _fetch_once(adapter: Adapter, version: str, platform: Platform, home: Path) -> None:
    for folder in (cache_folder(), home.parent):
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)
    with home.with_name(f"{home.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if home.exists():
            return
        shutil.rmtree(draft := home.with_name(f"{home.name}.draft"), ignore_errors=True)
        (files := draft / "files").mkdir(parents=True)
        try:
            with tempfile.TemporaryDirectory(dir=draft) as downloads:
                packages = _from_npm(adapter, version, platform, files, Path(downloads))
                if adapter.runtime:
                    packages |= _from_conda(adapter.runtime, platform, files / "runtime", Path(downloads))
            for path in adapter.program(platform):
                if not (files / path).is_file():
                    raise CannotFetch(f"it has no {path}. Use npm 10 or later, or {adapter.tested_version}")
            for each in (draft, *draft.rglob("*")):
                if not each.is_symlink():
                    each.chmod(0o755 if each.stat().st_mode & 0o100 else 0o644)
            digest = _tree_hash(files)
            bundle = Bundle(files.rename(draft / f"{adapter.name}-{digest[:16]}"), platform, digest, packages)
            (draft / "manifest.json").write_text(json.dumps(asdict(bundle) | {"folder": bundle.folder.name}))
            draft.rename(home)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _from_npm(
    adapter: Adapter, version: str, platform: Platform, into: Path, downloads: Path
) -> dict[str, str]:
    """npm knows the user's registry, proxy and certificates, and checks each download against its hash."""
    search_path = os.environ.get("PATH", os.defpath)
    if shutil.which("npm") is None:
        _from_conda(("nodejs 22.*",), this_platform(), downloads / "node", downloads)
        search_path = f"{downloads / 'node/bin'}{os.pathsep}{search_path}"
    system, processor = npm_platform(platform)
    argv = [
        "npm",
        "install",
        f"--prefix={into}",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--save-exact",
    ]
    argv += ["--package-lock", "--include=optional", f"--os={system}", f"--cpu={processor}", "--libc=glibc"]
    argv += [f"--cache={downloads / 'npm'}", "--no-update-notifier", "--loglevel=error", "--logs-max=0"]
    try:
        ran = subprocess.run(
            [*argv, f"{adapter.package}@{version}"],
            env=os.environ | {"PATH": search_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_NPM_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise CannotFetch(f"npm took more than {_NPM_TIMEOUT_S // 60} minutes") from None
    if ran.returncode:
        raise CannotFetch(one_line(ran.stderr))
    packages = {
        f"{facts.get('name') or path.rpartition('node_modules/')[2]}@{facts['version']}": facts.get(
            "integrity", ""
        )
        for path, facts in json.loads((into / "package-lock.json").read_text())["packages"].items()
        if path and (into / path).exists()
    }
    for name, integrity in packages.items():
        if _PINNED.get(name, integrity) != integrity:
            raise CannotFetch(f"the registry's {name} is not the one that its maker published")
    # These name the registry, which may have a password in its address.
    for name in ("package-lock.json", "node_modules/.package-lock.json"):
        (into / name).unlink(missing_ok=True)
    return packages


def _from_conda(specs: tuple[str, ...], platform: Platform, into: Path, downloads: Path) -> dict[str, str]:
    import rattler

    async def install() -> dict[str, str]:
        system = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(oldest), rattler.BuildString("0")
            )
            for name, oldest in (_OLDEST_SYSTEMS[platform.system] | {"__unix": "0"}).items()
        ]
        records = await rattler.solve(
            [os.environ.get("ORCHESTRATE_CONDA_CHANNEL") or "conda-forge"],
            specs,
            rattler.Gateway(downloads / "index"),
            [subdir := rattler.Subdir(_CONDA_PLATFORMS[platform]), rattler.Subdir("noarch")],
            virtual_packages=system,
        )
        # Some files have their folder written into them, which must not be a path of this machine.
        place = None if into.is_relative_to(downloads) else f"{BUNDLE_MOUNT}/{into.name}"
        await rattler.install(
            records,
            into,
            downloads / "conda",
            alternative_target_prefix=place,
            platform=subdir,
            execute_link_scripts=False,
            show_progress=False,
        )
        return {
            f"{each.name.source}@{each.version}": f"sha256-{(each.sha256 or b'').hex()}" for each in records
        }

    try:
        packages = asyncio.run(install())
    except Exception as error:  # its errors have no base class of their own
        raise CannotFetch(f"{' and '.join(specs)} from conda-forge: {one_line(str(error))}") from None
    for unused in ("conda-meta", "include", "share"):
        shutil.rmtree(into / unused, ignore_errors=True)
    return packages


def _tree_hash(root: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*")):
        content = os.readlink(path) if path.is_symlink() else ""
        if not content and path.is_file():
            with path.open("rb") as file:
                content = f"{path.stat().st_mode:o} {hashlib.file_digest(file, 'sha256').hexdigest()}"
        digest.update(json.dumps([str(path.relative_to(root)), content]).encode())
    return digest.hexdigest()
