"""Time the features, and measure their peak memory."""
