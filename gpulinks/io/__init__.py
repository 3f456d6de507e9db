"""Byte access: files, URLs, locators, the scan cache, shards and image decoding."""
