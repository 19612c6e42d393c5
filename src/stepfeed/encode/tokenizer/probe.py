"""Texts on which tokenizer libraries tend to disagree."""

PROBE = [
    "",
    " ",
    "Hello, world! It's 9:30, isn't it? WE'LL see: they'Ve 1,234,567.890 e-mails.",
    "  two leading,   three inner and trailing  ",
    "tabs\t\tand\r\nnewlines\n\n\n  \n\tthen\x0b\x0c\x85\xa0\u2028\u3000more",
    "lists:\n\n1. one\n  2) two  3   4\n\n5",
    "def f(x_1: int) -> str:\n    return f'{x_1!r:>10}'  # camelCaseHTTPServer\n",
    "https://example.com/a_b/c?d=e&f=%20#g ...--->>>*** /\n/",
    "café cafe\u0301 Ångström \u212b ﬁ İstanbul ǅ ß ẞ",
    "中文和日本語のテキスト、한국어 텍스트。１２３ 一二三",
    "Привет, мир! Γειά σου مرحبا ١٢٣ שלום नमस्ते १२३ ภาษาไทย ๑๒",
    "x² + ½  ³ Ⅷ ① 𝟘𝟙",
    "😀 👨‍👩‍👧‍👦 🇩🇪 ❤️ \u200b\u200d\ufeff\ufffd",
    "\x00\x01\x04\x1b[0m\x7f",
    "a" * 300 + " " * 300 + "0" * 100 + "\n" * 100 + "=" * 300,
]
