"""The fused attention kernel.

A *row* is one query of one head. A *unit* is a run of rows that share a key head, so they read each key and value
together. Keys are taken in *blocks* at fixed positions. Each block gives each row a *summary*, as in online softmax,
and the summaries are merged in order, so threads can share a unit's blocks without changing a bit.

| file | job |
|---|---|
| `plan`, `layout` | divide a call into units, and lay out the scratch |
| `kernel` | the entry point: a unit's blocks, on one thread or on several |
| `rows` | where a unit's operands lie |
| `masks` | which keys a row sees, and the bias |
| `blocks` | one block's summaries: two matrix products with the exponentials between them |
| `multiplication` | those products, and the order of their sums |
| `summaries` | merging them, and the result |
"""
