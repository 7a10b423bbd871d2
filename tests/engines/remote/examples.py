"""One call, as each version of each format has it."""


def call(name, arguments="{}"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


OSLO = '{"city": "Oslo", "n": 3}'
KIMI = "<|open|>argument key={}<|sep|>{}<|close|>argument<|sep|>"
DSML = "<｜DSML｜parameter name={}>{}</｜DSML｜parameter>\n"
EXAMPLES = [
    ("hermes", f"<think>\nLook it up.\n</think>\n\n{call('f', OSLO)}"),
    (
        "qwen-xml",
        "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n<parameter=n>\n3\n"
        "</parameter>\n</function>\n</tool_call>",
    ),
    ("llama", f'{{"name": "f", "parameters": {OSLO}}}'),
    ("function-tag", f"<function=f>{OSLO}</function>"),
    ("pythonic", "[f(city='Oslo', n=3)]"),
    ("rubra", "starttoolcall{'arguments': {'city': 'Oslo', 'n': 3}, 'name': 'f'}endtoolcall"),
    ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {OSLO}, "id": "z9y8x7w6v"}}]'),
    ("mistral", f"[THINK]Look it up.[/THINK][TOOL_CALLS]f[ARGS]{OSLO}"),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{OSLO}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{OSLO}<｜tool▁call▁end｜>"
        "<｜tool▁calls▁end｜>",
    ),
    (
        "deepseek",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n'
        + DSML.format('"city" string="true"', "Oslo")
        + DSML.format('"n" string="false"', 3)
        + "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    ),
    (
        "glm",
        "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>n</arg_key>\n"
        "<arg_value>3</arg_value>\n</tool_call>",
    ),
    (
        "kimi",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
        f"{OSLO}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "kimi",
        '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
        + KIMI.format('"city" type="string"', "Oslo")
        + KIMI.format('"n" type="number"', 3)
        + "<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.f <|constrain|>json<|message|>{OSLO}",
    ),
    (
        "gemma",
        "<|channel>thought\nLook it up.\n<channel|>"
        '<|tool_call>call:f{city:<|"|>Oslo<|"|>,n:3}<tool_call|>',
    ),
]
