import io

import pytest
from corpus import ADA, BEN, CLEO, mail, mbox, outlook, reasons, seen, write
from documents import zipped
from hypothesis import given
from hypothesis import strategies as st

from harvestry.mailboxes import split_mbox
from harvestry.workers.mime import read_letter

ORIGINAL = "The lease on the Dover warehouse runs out in October\nand the landlord wants nine percent more."
QUOTES = {
    "marked": "On Fri, 1 Mar 2024 at 12:00, Ada Okafor\n<ada@firm.test> wrote:\n> " + ORIGINAL.replace("\n", "\n> "),
    "wrapped": "Ada wrote:\n\n> The lease on the Dover\n> warehouse runs out in October and the landlord\n> wants nine percent more.",
    "outlook": f"-----Original Message-----\nFrom: Ada Okafor\nSent: Friday\nTo: Ben\nSubject: lease\n\n{ORIGINAL}",
}


def reply(body, **headers):
    return mail("reply", body, parent="lease", **{"From": BEN, "To": ADA, "Subject": "Re: lease"} | headers)


@pytest.mark.parametrize("quote", QUOTES)
def test_a_quote_goes_while_its_original_is_there(home, root, quote):
    write(root, {"a.eml": mail("lease", ORIGINAL), "b.eml": reply(f"Too much.\n\n{QUOTES[quote]}")})
    assert home.add(root).documents == 1
    assert sorted(hit.text for hit in home.search("lease")) == [ORIGINAL, "Too much."]
    (root / "a.eml").unlink()
    home.sync()
    assert [hit.text for hit in home.search("lease")] == [f"Too much.\n\n{QUOTES[quote]}"]


def test_a_quote_stays_for_those_who_lack_the_original(home, root):
    original = mail("lease", ORIGINAL + "\nKeep the arrears quiet.", Subject="arrears")
    home.add(write(root, {"a.eml": original, "b.eml": reply(f"Cleo, look.\n{QUOTES['marked']}", Cc=CLEO)}))
    assert [seen(home, "lease", user).count("nine percent") for user in (None, ADA, BEN, CLEO)] == [1, 1, 1, 1]
    assert "arrears" not in seen(home, "lease arrears", CLEO)


def test_answers_between_quotes_and_altered_quotes_stay(home, root):
    body = "> The lease on the Dover warehouse runs out in October\nThen we move.\n> and the landlord wants ten percent more."
    home.add(write(root, {"box.mbox": mbox(mail("lease", ORIGINAL), reply(body))}))
    assert home.search("then we move")[0].text == "Then we move.\n> and the landlord wants ten percent more."


def test_a_late_mail_joins_two_threads(home, root):
    assert home.add(write(root, {"a.eml": mail("a", "first"), "c.eml": mail("c", "third", parent="b")})).documents == 2
    write(root, {"b.eml": mail("b", "second", parent="a")})
    assert home.sync()[0].documents == 1
    (root / "b.eml").unlink()
    assert home.sync()[0].documents == 2


def test_one_mail_in_two_mailboxes_is_one_result(home, root):
    write(
        root,
        {
            "ada.mbox": mbox(mail("lease", ORIGINAL, Bcc=CLEO)),
            "ben.mbox": mbox(mail("lease", ORIGINAL, Received="by mx")),
        },
    )
    home.add(root / "ada.mbox")
    home.add(root / "ben.mbox", owner="assistant@firm.test")
    assert [
        len(home.search("lease", user=user)) for user in (None, ADA, CLEO, "assistant@firm.test", "x@firm.test")
    ] == [1, 1, 1, 1, 0]
    assert "cleo" not in repr(home.search("lease")).lower()
    home.remove("ada.mbox")
    assert [len(home.search("lease", user=user)) for user in (ADA, CLEO)] == [1, 0]


def test_share_opens_a_mailbox_only_where_it_is_the_source(home, root):
    write(
        root, {"box.mbox": mbox(mail("lease", ORIGINAL)), "Inbox": mbox(mail("x", "the audit")), "a.md": "the picnic"}
    )
    home.add(root, share="everyone")
    assert [hit.text for hit in home.search("lease audit picnic", user=CLEO)] == ["the picnic"]
    home.add(root / "box.mbox", share="everyone")
    assert "Dover" in seen(home, "lease", CLEO)


def test_a_document_that_looks_like_mail_grants_nothing(home, root):
    home.add(write(root, {"notes.txt": mail("lease", ORIGINAL)}))
    assert "Dover" in seen(home, "lease") and seen(home, "lease", BEN) == ""


def test_maildir_with_folders_and_drafts(home, root):
    files = {
        "cur/1700000001.M1.host:2,S": mail("a", "the inbox letter"),
        "new/1700000002.M2.host": mail("b", "the unread letter"),
        ".Sent/cur/1700000003.M3.host:2,S": mail("c", "the sent letter"),
        ".Drafts/cur/1700000004.M4.host:2,S": mail("d", "the unsent letter"),
        "tmp/1700000005.M5.host": mail("e", "the half-written letter"),
        "dovecot-uidlist": "3 V1",
    }
    assert home.add(write(root, files)).documents == 4
    assert [len(home.search("letter", user=user)) for user in (ADA, BEN)] == [4, 3]


def test_takeout_in_a_zip(home, root):
    labels = {"kept": "Inbox,Important", "spam": "Spam", "draft": "Drafts"}
    box = mbox(*(mail(name, f"the {name} letter", X_Gmail_Labels=value) for name, value in labels.items()))
    home.add(write(root, {"takeout.zip": zipped({"Takeout/Mail/All mail.mbox": box})}) / "takeout.zip")
    assert {hit.title for hit in home.search("letter")} == {"kept", "draft"}
    assert {hit.title for hit in home.search("letter", user=BEN)} == {"kept"}
    assert list(reasons(home).values()) == ["skipped: its mail program has it in Spam"]


def test_attachments_are_documents_and_fail_alone(home, root):
    attach = {"rent.csv": b"Site;Rent\nDover;900\nLeeds;700\n", "bad.pdf": b"%PDF-1.7 junk"}
    home.add(write(root, {"m.eml": mail("lease", "Figures attached.", attach=attach)}))
    hit = home.search("Dover rent", user=BEN)[0]
    assert (hit.title, hit.authors) == ("rent.csv", ["Ada Okafor"])
    assert "Site: Dover; Rent: 900" in hit.text and hit.uri.endswith("/m.eml#attachment=rent.csv")
    assert seen(home, "Dover", CLEO) == "" and list(reasons(home)) == ["m.eml/bad.pdf"]


def test_outlook_message(home, root):
    strings = {0x0037: "Lease", 0x1000: ORIGINAL, 0x0C1A: "Ada Okafor", 0x5D01: ADA, 0x001A: "IPM.Note"}
    home.add(write(root, {"m.msg": outlook(strings, BEN, ("terms.txt", b"Six months of notice."))}))
    assert {(h.title, h.text, *h.authors) for h in home.search("lease", user=BEN)} == {
        ("Lease", ORIGINAL, "Ada Okafor"),
        ("terms.txt", "Six months of notice.", "Ada Okafor"),
    }
    assert seen(home, "lease", CLEO) == ""


@pytest.mark.parametrize(
    ("text", "codec", "label"),
    [
        ("负责人是王喆", "gbk", "gb2312"),
        ("Größe “12” €", "cp1252", "iso-8859-1"),
        ("Größe über alles", "utf-8", "us-ascii"),
        ("회의는 내일입니다", "iso2022_kr", "iso-2022-kr"),
        ("Café Müller", "utf-8", "iso-8859-1"),
        ("Größe über alles", "utf-8", "x-unknown"),
        ("Die Größe der Tür müssen wir ändern", "cp1252", "utf-8"),
        ("会議は明日です", "iso-2022-jp", "ISO-2022-JP"),
        ("회의는 내일입니다", "cp949", "ks_c_5601-1987"),
    ],
)
def test_charsets_as_mail_programs_label_them(text, codec, label):
    assert read_letter(mail("m", text.encode(codec), Content_Type=f"text/plain; charset={label}")).body == text


def test_headers_as_people_send_them():
    headers = {
        "From": "=?utf-8?q?M=C3=BCller=2C_J=C3=B6rg?= <jm@firm.test>",
        "To": f"\"{CLEO}\" <{ADA}>; Team: '{BEN}';",
        "Subject": "Re: =?utf-8?b?w4Q=?=\n =?utf-8?q?pfel?= für alle",
        "Date": "yesterday",
        "References": "<a b@x> junk <c@x>",
    }
    letter = read_letter(mail("m", "Hello", **headers))
    assert (letter.senders, letter.recipients) == ([("Müller, Jörg", "jm@firm.test")], [ADA, BEN])
    assert (letter.subject, letter.time, letter.references) == ("Re: Äpfel für alle", None, ["ab@x", "c@x"])


def test_html_serves_where_the_plain_part_is_a_stub():
    body = f"--c\nContent-Type: text/plain\n\nThis mail is in HTML, which your program cannot show. Please open it in a browser.\n--c\nContent-Type: text/html\n\n<p>{ORIGINAL}</p>\n--c--\n"
    letter = read_letter(mail("m", body, Content_Type="multipart/alternative; boundary=c"))
    assert letter.body.split() == ORIGINAL.split()


@given(
    st.dictionaries(
        st.sampled_from(["From", "To", "Subject", "Date", "Message_ID", "References"]),
        st.text('a@<>[]:;,"=?\\( é', max_size=12),
    )
)
def test_no_header_loses_the_body(headers):
    assert read_letter(mail("m", "Hello", **headers)).body == "Hello"


LINES = st.sampled_from(
    ["From here on", "From Mon 4 March we open at 9:30.", "From Ada", "Note: this", "", "text", "> From a quote"]
)


@given(
    st.lists(st.lists(LINES, max_size=6), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_an_mbox_splits_into_the_mails_that_made_it(bodies, line_end, encoding, escaped):
    mails = [mail(f"m{n}", "\n".join([*lines, "end"])) for n, lines in enumerate(bodies)]
    box = mbox(*(m.replace(b"\nFrom ", b"\n>From ") if escaped else m for m in mails))
    saved = io.BytesIO(box.decode().replace("\n", line_end).encode(encoding))
    assert [m.replace(b"\r", b"").strip() for m in split_mbox(saved, 10_000)] == mails


@pytest.mark.parametrize(
    ("own", "frame"),
    [
        ("Do not sign, the price rose to 41M since Ada wrote this:", "{own}\n> {0}\n> {1}"),
        ("Date: 12 May, 14:00\nSubject: kickoff in room 7", "{own}\n> {0}\n> {1}"),
        ("landlord", "From: Ada\nSent: Friday\n\n{0}\n{own}\n{1}"),
    ],
)
def test_the_writers_own_lines_are_never_taken_for_a_quote(home, root, own, frame):
    home.add(
        write(root, {"a.eml": mail("lease", ORIGINAL), "b.eml": reply(frame.format(*ORIGINAL.splitlines(), own=own))})
    )
    assert {hit.text for hit in home.search("lease")} == {ORIGINAL, own}


def test_mail_programs_own_folders(home, root):
    apple = mail("apple", "letter apple")
    files = {
        "Mail.mbox/Messages/1.emlx": b"%d    \n%s<plist>flags</plist>" % (len(apple), apple),
        "Mail.mbox/Attachments/1/2/a.txt": "letter enclosed",
        "Inbox.sbd/shop.com": mbox(mail("shop", "letter shop"), mail("gone", "letter gone", X_Mozilla_Status="0009")),
        "Inbox.sbd/shop.com.msf": "letter index",
        "old.mbox.bak": mbox(mail("old", "letter old")),
        "Drafts.sbd/older": mbox(mail("d1", "letter d1")),
        "Entwürfe/2.eml": mail("d2", "letter d2"),
        "M/cur/1700000001.M1.host:2,ST": mail("trashed", "letter trashed"),
    }
    home.add(write(root, files), share="everyone")
    found = [
        {hit.text.removeprefix("letter ") for hit in home.search("letter", user=user)} for user in (None, BEN, CLEO)
    ]
    assert found == [{"apple", "enclosed", "shop", "old", "d1", "d2"}, {"apple", "shop", "old"}, set()]


def test_a_hit_does_not_tell_whose_mailbox_holds_a_blind_copy(home, root):
    write(root, dict.fromkeys(["cleo.mbox", "ben.mbox"], mbox(mail("lease", ORIGINAL))))
    home.add(root / "cleo.mbox", owner=CLEO)
    assert [(hit.uri, hit.source) for hit in home.search("lease", user=BEN)] == [("mid:lease@firm.test", "mail")]
    home.add(root / "ben.mbox", owner=BEN)
    assert [[hit.source for hit in home.search("lease", user=user)] for user in (BEN, CLEO)] == [
        ["ben.mbox"],
        ["cleo.mbox"],
    ]


@pytest.mark.parametrize(
    ("header", "addresses"),
    [
        (f"{CLEO} <{BEN}>", [BEN]),
        (f'"Ben <{BEN}>, {CLEO}', [BEN, CLEO]),
        (f"Marsh, Cleo (Ops <{CLEO}>", [CLEO]),
        (f"{BEN} (for {CLEO})", [BEN]),
        (f"=?utf-8?q?{CLEO}=2C?= <o'neil@firm.test>", ["o'neil@firm.test"]),
        ("undisclosed-recipients:;", []),
    ],
)
def test_recipients_are_those_whom_the_mail_reached(header, addresses):
    assert list(filter(None, read_letter(mail("m", "Hello", To=header)).recipients)) == addresses


def test_a_stray_byte_or_a_wrapping_does_not_garble_the_rest():
    assert read_letter(mail("m", "café in Zürich".encode() + b"\xa0")).body == "café in Zürich\ufffd"
    flowed = mail("m", "deli \nvery is  \nlate\n-- \nAda", Content_Type="text/plain; format=flowed; delsp=yes")
    assert read_letter(flowed).body == "delivery is late\n-- \nAda"
