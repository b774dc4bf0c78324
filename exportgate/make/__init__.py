"""Making exports: tracing, patches, graph rewrites and quantising. Nothing that judges an export imports this."""
