import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from corpus import ADA, CLEO

from harvestry import Harvestry, HarvestryError
from harvestry.state import schema


def test_the_migrations_give_the_schema(home):
    with home._backends.database.read() as db:
        context = MigrationContext.configure(db)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_a_home_is_private(home):
    assert stat.S_IMODE(home.home.stat().st_mode) == 0o700


def test_a_newer_home_is_refused(home):
    with closing(sqlite3.connect(home.home / "state.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(HarvestryError, match="newer harvestry"):
        Harvestry()


def test_variables_override_the_file_and_mistakes_are_named(home, monkeypatch):
    (home.home / "harvestry.toml").write_text("parse_seconds = 7\nthreads = 3")
    monkeypatch.setenv("HARVESTRY_THREADS", "1")
    with Harvestry() as reopened:
        assert (reopened._backends.settings.parse_seconds, reopened._backends.settings.cores) == (7, 1)
    (home.home / "harvestry.toml").write_text("modle = 'english'")
    with pytest.raises(HarvestryError, match=r"modle.*harvestry\.toml"):
        Harvestry()


@pytest.mark.parametrize("dump", sorted(Path(__file__).parent.glob("homes/*.sql")), ids=lambda dump: dump.stem)
def test_the_state_of_every_release_opens_whole(dump, tmp_path):
    """A release that changes what is stored adds a dump here. None is ever edited."""
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        db.execute("PRAGMA journal_mode=WAL")
        db.executescript(dump.read_text())
    with Harvestry(tmp_path) as home:
        home.audit()
        assert {user: {hit.text for hit in home.search("van", user=user)} for user in (ADA, CLEO)} == {
            ADA: {"Who has the van keys?", "Ada Okafor: Sell the van."},
            CLEO: {"The kiln is fired on Mondays."},
        }
        assert [problem.name for problem in home.problems()] == ["bad.pdf"]
