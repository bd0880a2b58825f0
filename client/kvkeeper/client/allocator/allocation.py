"""What one request holds."""

from kvkeeper.client.allocator.lookup import Hit
from kvkeeper.client.allocator.prefix import Prefix


class Allocation:
    """One request, from its prefix lookup to its release. Only the allocator changes it."""

    def __init__(self, request_id: str, prefix: Prefix, hit: Hit, generation: int) -> None:
        self.id = request_id
        self.prefix = prefix
        self.released = False
        self.admitted_in: int | None = None
        """How many steps came before the one that admitted it."""
        self.restart(hit, generation)

    def restart(self, hit: Hit, generation: int) -> None:
        self.generation = generation
        """The index's generation when it got its first block. It publishes in no other."""
        self.rows = hit.rows
        """The blocks of each group, with 0 in place of those that it does not hold."""
        self.hit = hit.length
        """Tokens found in the cache."""
        self.shared = hit.shared
        """Where its tokens part from those of earlier requests. A state is worth caching there."""

        self.computed = hit.length
        """Tokens of the prefix hit and of the answered steps."""
        self.low = hit.length
        """Where its next step starts if every draft in flight is rejected."""
        self.high = hit.length
        """Where it starts if all are accepted."""

        self.published = hit.length
        """Tokens whose attention blocks have entries."""
        self.trimmed = hit.length
        """The position for which blocks out of use were last given back."""
        # Most steps cross no block boundary. The next two fields spare those the work per group.
        self.capacity = 0
        """A step that ends by this position needs no further block."""
        self.next_review = 0
        """Until `computed` reaches this, no block fills up or falls out of use."""
