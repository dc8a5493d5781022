"""Tidewater Ferries, a small invented company: a handbook, a mailbox and a Slack export."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harvestry.api import Harvestry

# (question, who asks)
TOUR: list[tuple[str, str | None]] = [
    ("why did we move the booking database?", None),
    ("what do I do when a crossing is cancelled?", None),
    ("how much are we offering for Skerry Lines?", "mara@tidewater.example"),
    ("how much are we offering for Skerry Lines?", "jonas@tidewater.example"),
]


def load(home: "Harvestry") -> None:
    folder = Path(__file__).parent
    for source in home.sources():
        if Path(source.location).parent != folder:  # From another installation.
            home.remove(source.name)
    home.add(folder / "handbook", share="everyone")
    home.add(folder / "slack", workspace="tidewater-example")
    home.add(folder / "mail.mbox", owner="mara@tidewater.example")
