# Overlay: 20 of UnlearnPII's people instead of the synthetic ones. Put its file in the working directory.
models:
  UnlearnPII: {data.pool: [test_retain_pii.json], data.people: 20, data.pool_rows: 3, memorize: true}
