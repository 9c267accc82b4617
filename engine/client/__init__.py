"""An engine without Ray: in this process, or in a child."""
