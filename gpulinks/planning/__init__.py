"""From inputs to shards: listing, scanning, indexing and reuse of finished shards."""
