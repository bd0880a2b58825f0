"""Protobuf's encoding, written by hand for the messages whose speed matters.

The library's Python API costs a call per element of a repeated field. On the wire a packed
`repeated sfixed32` is a little-endian array after its tag and length, so this package moves it as
one run of bytes. It writes what the library would, and reads every valid encoding.
"""
