import random
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harvestry.workers.mask import MASK, mask


def noise(length, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(letters, k=length))


KEYS = [
    "ghp_" + noise(36),
    "glpat-" + noise(20),
    f"xoxb-{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}",
    "sk_live_" + noise(24),
    "GOCSPX-" + noise(28),
    "sk-proj-" + noise(48),
    "AIza" + noise(35),
    "AKIA" + noise(16, string.ascii_uppercase + "234567"),
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOi{noise(30)}.{noise(43)}",
]


@given(st.sampled_from(KEYS), st.sampled_from(["{}", "Use {}.", "é 数 ({}), ok", "`{}`", '"{}"', "> {}\r\n", "{}, or {}!", "密钥是{}。", "{} # gitleaks:allow"]))  # fmt: skip
def test_a_key_is_masked_wherever_it_stands(key, frame):
    assert mask(frame.replace("{}", key)) == frame.replace("{}", MASK)


@pytest.mark.parametrize(
    ("frame", "secret"),
    [
        ("postgres://app:{}@db.internal:5432/orders", "hunter2"),
        ("https://ci:{}@git.test/repo.git", "p@ss/word".replace("/", "%2F")),
        ("The wifi password is {}.", "Harb0ur-Seal-77"),
        ("the password for the staging box: {}", "tr0ub4dor&3"),
        ("DB_PASSWORD={}", "swordfish"),
        ("https://ada@firm.test:{}@proxy.test:3128", "Tr0ub4dor3x"),
        ("postgres://app:{}@db/x", "ab/Cd3fGh9"),
        (r"postgres:\/\/app:{}@db", "hunter2"),
        ("https://{}@git.test/repo", noise(32, "0123456789abcdef")),
        ("https://store.test/a?sv=2024&sig={}&sp=r", noise(44)),
        ("Password: **{}**", "Tr0ub4dor3x"),
        ("the password is ```{}```", "Tr0ub4dor3x"),
        ("Password:\n{}", "$umm3r2024!x"),
        ("Password (prod): {}; User: root", "Tr0ub(4dor3x"),
        ("User: Password; root: {}", "Tr0ub4dor3x"),
        ("password = {}", "Winter_Is_Coming"),
        ("use the API key {} from now on", noise(32)),
        ("log in with password {}", "Wint3r!2024"),
        ("The password was changed to {}.", "Wint3r!2025"),
        ("mysql -u root -p{} orders", "Tr0ub4dor4"),
        ("DB_PASS={}", "Tr0ub4dor3x"),
        ("<password>{}</password>", "swordfish"),
        ("mysql --password {} orders", "swordfish"),
        ("password: '{}'", "correct horse battery 9"),
        ('{{"client_secret": "{}"}}', noise(32)),
        ("aws_secret_access_key = {}", noise(40)),
        ("https://api.test/v1?api_key={}&page=2", noise(32, "0123456789abcdef")),
        ("curl -H 'Authorization: Bearer {}'", noise(40)),
    ],
)
def test_a_labelled_secret_is_masked(frame, secret):
    assert mask(frame.format(secret)) == frame.format(MASK)


@pytest.mark.parametrize("prefix", ["", "> ", "    "])
@pytest.mark.parametrize("end", ["-----END RSA PRIVATE KEY-----\n", ""])
def test_a_private_key_is_masked_even_quoted_or_cut_short(prefix, end):
    lines = ["-----BEGIN RSA PRIVATE KEY-----", "MIIEow" + noise(58), noise(64), noise(63), end]
    masked = mask("Here:\n" + "\n".join(prefix + line for line in lines) + "\nThanks, Ada")
    assert not any(line[:20] in masked for line in lines[1:4]) and masked.endswith("Thanks, Ada")


@pytest.mark.parametrize(
    "text",
    [
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 fixes PPR-9087",
        "request 123e4567-e89b-12d3-a456-426614174000 from U024BE7LH",
        f"sha256: {noise(64, '0123456789abcdef')}",
        f"https://docs.test/document/d/{noise(44)}/edit?usp=sharing&pageToken={noise(30)}",
        "ssh://git@host.test:22/repo.git and https://host.test:8443/a@b",
        "The password is required, and the token is refreshed hourly.",
        "password = os.environ['DB_PASSWORD']; token = self.next_token; secret: ${VAULT_SECRET}",
        "Reset your password: https://login.test/reset2",
        "primary key: customer_id_2024_archive",
        "https://app.test:8443?email=ada@firm.test",
        "Azure tenant id: 72f988bf-86f1-41af-91ab-2d7cd011db47, client_id: 04b07795-8ddb-461a-bbee-02f9e1bf7b46",
        "Secret: arn:aws:secretsmanager:eu-west-1:123456789012:x and secret: prod-db-credentials-v2-eu-west-1",
        "My password is expired! Forgot your password: support@firm.test",
        "Reset password: 2024-03-05T10:00:00Z, connect(password=password)",
        "See the password policy, password rules-2024 and token bucket; password: 12-character minimum",
        "The tests pass: 1200ms. A bypass=always flag.",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert mask(text) == text
