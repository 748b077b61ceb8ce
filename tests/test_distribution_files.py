import configparser
from fnmatch import fnmatch

from tests.support.jobs import ROOT


def test_setup_cfg_ships_every_file_of_the_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    data = setup["options.package_data"]["ppo_mpi"].replace(",", " ").split()
    package = ROOT / "ppo_mpi"
    files = [p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    assert files
    for path in files:
        name = path.relative_to(package)
        if path.suffix == ".py":
            assert all((package / up / "__init__.py").exists() for up in name.parents), name
        else:
            assert any(fnmatch(str(name), pattern) for pattern in data), name
