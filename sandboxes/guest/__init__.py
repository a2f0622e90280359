"""The program that runs inside every sandbox.

It is copied into the toolkit as a top-level package, so it uses relative imports and only the
standard library. Start-up time and memory count once per sandbox: no asyncio, typing or dataclasses,
and `lean` in place of the modules that it names.
"""
