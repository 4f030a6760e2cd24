"""What counts as a credential, and what only looks like one."""

import pytest

from gpuherd.agent.protocol import credentials

HF = "hf_" + "MadeUp" * 6
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "bWFkZSB1cA" * 7 + "\n-----END OPENSSH PRIVATE KEY-----\n"


@pytest.mark.parametrize(
    "word",
    [
        f"HF_TOKEN={HF}",
        f"WHATEVER={HF}",
        "HUGGING_FACE_HUB_TOKEN=made-up-1234",
        "WANDB_API_KEY=" + "0123456789" * 4,
        "aws_secret_access_key=made/up+made/up+made/up",
        "CLIENT_SECRET=made-up-value",
        "DB_PASSWORD=pass word",
        "PGPASSWORD=1234",
        "DATABASE_URL=postgresql://me:made-up@db.example/x",
        f"DEPLOY={KEY}",
    ],
)
def test_a_credential_is_known_by_its_name_or_its_value(word):
    assert credentials.is_credential(*word.split("=", 1))


@pytest.mark.parametrize(
    "word",
    [
        "MAX_TOKENS=512",
        "BATCH_TOKENS=25600",
        "TOKENIZER=bert-base-uncased",
        "PAD_TOKEN=endoftext",
        "NEW_TOKEN=<|im_start|>",
        "FIRST_TOKEN=[unused0]",
        "MAX_TOKEN=100000000",
        "USE_AUTH_TOKEN=true",
        "HF_TOKEN=",
        "HF_TOKEN=${HF_TOKEN}",
        "HF_TOKEN_PATH=/data/hf/token",
        "PRIVATE_KEY=~/.ssh/id_ed25519",
        "TEXT_KEY=instruction",
        "PASSWORD_LENGTH=12",
        "INDEX=https://user:${TOKEN}@pypi.example/simple",
        "REPO=ssh://git@host.example:22/a@b",
        "MODEL=hf_checkpoint_converted_from_megatron",
        "TASK=task-" + "a" * 40,
    ],
)
def test_other_values_are_not(word):
    assert not credentials.is_credential(*word.split("=", 1))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("export WANDB_API_KEY='made-up-1234'; python train.py", {"made-up-1234"}),
        ("vars: {LR: 3e-4, API_TOKEN: made-up-1234}", {"made-up-1234"}),
        (f"hf auth login --token {HF}", {HF}),
        ('HF_TOKEN=$(cat token) API_KEY="$KEY" MAX_TOKENS=123456789 python train.py', set()),
        ("secrets: [HF_TOKEN]\n# Export HF_TOKEN: gated models need it", set()),
    ],
)
def test_credentials_are_found_where_they_are_written_out(text, values):
    assert {value for _, value in credentials.found_in(text)} == values


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (".env", "", True),
        ("conf/.env.production", "", True),
        ("conf/prod.env", "", True),
        (".netrc", "", True),
        ("deploy_key", KEY, True),
        ("account.json", '{"private_key": "' + KEY.replace("\n", "\\n") + '"}', True),
        ("token.txt", f"{HF}\r\n", True),
        ("Pulumi.dev.yaml", "config:\n  thesis:notify:\n    secure: v1:abc\n", True),
        ("Pulumi.dev.yaml", "config:\n  thesis:nodes: 2\n", False),
        (".env.example", "", False),
        ("environment.yml", "", False),
        ("deploy_key.pub", "ssh-ed25519 " + "AAAA" * 17, False),
        ("parse.py", 'HEADER = "-----BEGIN PRIVATE KEY-----"\n', False),
    ],
)
def test_a_file_of_secrets_is_known_by_its_name_or_its_content(path, content, expected):
    assert credentials.is_secret_file(path, content.encode()) == expected
