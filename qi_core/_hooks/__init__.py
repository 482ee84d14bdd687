"""The hooks that plugins implement, and the dispatcher that calls them."""
