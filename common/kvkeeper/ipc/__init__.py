"""The same-host contract: shared regions, the frame layout and signals."""
