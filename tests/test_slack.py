import json

import pytest
from corpus import ADA, BEN, CLEO, export, mail, reasons, say, seen, ts, write
from documents import zipped

from harvestry.workers.mrkdwn import render

DAY = 86400


@pytest.mark.parametrize("packed", [False, True])
def test_a_late_reply_joins_its_thread_and_has_its_own_link(home, root, packed):
    files = export(
        general=[say(0, "Where do we keep the lathe manual?"), say(90 * DAY, "In cabinet nineteen.", "U2", thread=0)]
    )
    write(root, {"export.zip": zipped({f"Firm/{name}": data for name, data in files.items()})} if packed else files)
    assert home.add(root / "export.zip" if packed else root, workspace="firm").documents == 1
    (hit,) = home.search("cabinet nineteen")
    assert hit.text == "Ada Okafor: Where do we keep the lathe manual?\nBen Sato: In cabinet nineteen."
    assert hit.uri == f"https://firm.slack.com/archives/C1/p{ts(90 * DAY).replace('.', '')}?thread_ts={ts(0)}&cid=C1"
    assert (hit.title, hit.authors, hit.kind) == ("#general", ["Ada Okafor", "Ben Sato"], "question")
    assert hit.time.isoformat() == "2024-05-30T12:00:00+00:00"


def test_bursts_end_at_a_long_pause_and_at_midnight(home, root):
    times = [0, 60, 5 * 3600, 12 * 3600 - 10, 12 * 3600 + 10]
    home.add(write(root, export(general=[say(time, f"remark {n}") for n, time in enumerate(times)])))
    assert sorted(hit.text.count("remark") for hit in home.search("remark")) == [1, 1, 1, 2]


def test_edits_and_deletes_reach_back_to_other_days(home, root):
    messages = [
        say(0, "The price is forty."),
        say(10, "The code word is plum."),
        say(20, "The venue is Oslo."),
        say(30, "This message was deleted.", "USLACKBOT", subtype="tombstone"),
        say(
            DAY,
            "The price is fifty.",
            "U2",
            subtype="message_changed",
            original_ts=ts(0),
            previous={"text": "The price is forty."},
        ),
        say(2 * DAY, "", subtype="message_deleted", original={"ts": ts(10), "text": "The code word is plum."}),
        {"ts": ts(3 * DAY), "subtype": "message_changed", "message": say(20, "The venue is Riga.")},
    ]
    home.add(write(root, export(general=messages)))
    assert [hit.text for hit in home.search("price")] == [
        "Ada Okafor: The price is fifty.\nAda Okafor: The venue is Riga."
    ]


def test_who_reads_which_conversation(home, root):
    talk = {name: [say(0, f"word-{name}")] for name in ("general", "guests", "board", "D1", "unlisted")}
    files = export(users={"U3": {"is_restricted": True}}, **talk) | {
        "board/notes.txt": "word-upload",
        "__uploads/F1/m.eml": mail("m", "word-stray"),
    }
    home.add(write(root, files), share="everyone")

    def view(user):
        return {name for name in [*talk, "upload", "stray"] if f"word-{name}" in seen(home, "word", user)}

    assert view(None) == {*talk, "upload", "stray"}
    assert view(ADA) == {"general", "guests", "board", "D1", "upload"}
    assert view(BEN.upper()) == {"general", "guests", "D1"}
    assert view(CLEO) == {"guests"}
    assert view("new@firm.test") == {"general", "guests"}


def test_a_change_of_members_needs_no_indexing(home, root, embedded):
    talk = {"board": [say(0, "the merger")], "general": [say(0, "the picnic")]}
    home.add(write(root, export(**talk)))
    embedded.clear()
    write(root, export(private=["U2", "U3"], users={"U3": {"deleted": True}}, **talk))
    home.sync()
    assert ["merger" in seen(home, "merger", user) for user in (ADA, BEN)] == [False, True]
    assert seen(home, "picnic merger", CLEO) == ""
    assert embedded == []


def test_a_channel_that_turns_private_closes(home, root):
    home.add(write(root, export(general=[say(0, "the picnic")])))
    write(
        root, {"channels.json": "[]", "groups.json": json.dumps([{"id": "C1", "name": "general", "members": ["U1"]}])}
    )
    home.sync()
    assert ["picnic" in seen(home, "picnic", user) for user in (ADA, BEN)] == [True, False]


def test_a_broken_listing_changes_nothing_and_opens_nothing(home, root):
    home.add(write(root, export(board=[say(0, "the merger")])), share="everyone")
    write(root, {"groups.json": "[{"})
    assert home.sync()[0].failed == 1
    assert "groups.json cannot be read" in reasons(home)["."]
    assert ["merger" in seen(home, "merger", user) for user in (ADA, BEN)] == [True, False]


def test_a_bad_message_or_day_costs_only_itself(home, root):
    day = json.dumps([{"text": "no time"}, 7, say(0, "the picnic")])
    home.add(write(root, export() | {"general/2024-03-01.json": day.encode("utf-16"), "general/2024-03-02.json": "[{"}))
    assert "picnic" in seen(home, "picnic")
    assert set(reasons(home)) == {f"general/2024-03-01.json/message {n}" for n in (1, 2)} | {"general/2024-03-02.json"}


def test_an_export_in_an_attachment_grants_nothing(home, root):
    attached = zipped(export(general=[say(0, "the picnic")]) | {"inner.eml": mail("inner", "the barbecue", To=CLEO)})
    home.add(write(root, {"m.eml": mail("outer", "See this.", attach={"export.zip": attached})}))
    assert "picnic" in seen(home, "picnic", BEN) and "barbecue" in seen(home, "barbecue", BEN)
    assert seen(home, "picnic barbecue", CLEO) == ""


def test_two_exports_show_a_thread_once_and_whole(home, root):
    thread = [say(0, "Who orders the toner?", thread=0), say(60, "Reception does.", "U2", thread=0)]
    home.add(write(root / "old", export(general=thread[:1])))
    home.add(write(root / "new", export(general=thread)))
    (hit,) = home.search("who orders the toner")
    assert "Reception" in hit.text


def section(*elements):
    return {"type": "rich_text", "elements": [{"type": "rich_text_section", "elements": list(elements)}]}


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"text": "<@U1> see <#C1> and <#C9|old>, <!here> <!subteam^S1|@ops>"}, "Ada see #general and #old, @here @ops"),
        ({"text": "&lt;@U1&gt; &amp;lt; <https://a.test/?x=1&amp;y|the doc>"}, "<@U1> &lt; the doc (https://a.test/?x=1&y)"),
        ({"text": "<mailto:a@b.test|a@b.test> <https://a.test>"}, "a@b.test https://a.test"),
        ({"text": "*hi*", "blocks": [section({"type": "text", "text": "hi"})]}, "*hi*"),
        ({"blocks": [section({"type": "text", "text": "a<b "}, {"type": "user", "user_id": "U1"})]}, "a<b Ada"),
        (
            {"text": "Deploy", "bot_id": "B1", "blocks": [
                {"type": "header", "text": {"type": "plain_text", "text": "Deploy done"}},
                {"type": "section", "fields": [{"type": "mrkdwn", "text": "By <@U1>"}]},
                {"type": "actions", "elements": [{"type": "button", "text": {"text": "Undo"}}]},
            ]},
            "Deploy done\nBy Ada",
        ),
        ({"attachments": [{"title": "Alert", "fields": [{"title": "Host", "value": "db1"}]}, {"fallback": "Up"}]}, "Alert\nHost: db1\nUp"),
        ({"blocks": [None], "attachments": [{"fallback": "Alert", "fields": [{"title": "Count", "value": 7}]}]}, "Alert\nCount: 7"),
        ({"attachments": [{"message_blocks": [{"message": {"blocks": [section({"text": "Shared"})]}}]}]}, "Shared"),
        ({"text": "Here", "blocks": None, "files": [{"name": "plan.pdf"}, {"mode": "tombstone"}]}, "Here\n[file: plan.pdf]"),
    ],
)  # fmt: skip
def test_a_message_reads_as_in_slack(message, text):
    assert "\n".join(render(message, {"U1": "Ada", "C1": "general"})).strip() == text


def test_the_record_of_an_edit_keeps_the_files(home, root):
    post = say(0, "Old caption", files=[{"name": "plan.pdf"}])
    home.add(write(root, export(general=[post, say(9, "", subtype="message_changed", original_ts=ts(0))])))
    assert [hit.text for hit in home.search("plan")] == ["Ada Okafor: [file: plan.pdf]"]


def test_an_export_as_windows_zips_it(home, root):
    names = json.dumps([{"id": "C1", "name": "teams"}, {"id": "C2", "name": "開発"}])
    files = export(users={"U2": {"real_name": "Ben \ud83d"}}, teams=[say(0, "picnic one")], 開発=[say(0, "picnic two")])
    members = {"teams\\": ""} | {
        name.replace("/", "\\").replace("開発", "xxxxxx"): data for name, data in files.items()
    }
    data = zipped(members | {"channels.json": names, "canvases.json": '[{"id": "F1"}]'}).replace(
        b"xxxxxx", "開発".encode()
    )
    home.add(write(root, {"e.zip": data}))
    assert {hit.title for hit in home.search("picnic", user=BEN)} == {"#teams", "#開発"}
    assert list(reasons(home)) == ["e.zip/canvases.json"]


def test_what_only_lies_near_an_export_is_read_as_itself(home, root):
    app = {"app/users.json": '{"ada": {}}', "app/logs/2024-01-05.json": '[{"level": "picnic log"}]'}
    near = {"mail/m.eml": mail("m", "picnic mail", To=CLEO), "notes.md": "picnic notes"}
    assert home.add(write(root, export(general=[say(0, "hello")]) | app | near), share=CLEO).failed == 0
    assert all(f"picnic {word}" in seen(home, "picnic", CLEO) for word in ("log", "mail", "notes"))


def test_a_conversation_taken_out_of_its_export_stays_closed(home, root):
    home.add(write(root, export(D1=[say(0, "the picnic")])) / "D1", share="everyone")
    assert [hit.text for hit in home.search("picnic")] == ["U1: the picnic"] and seen(home, "picnic", CLEO) == ""
