"""The op table: libnd4j's names and calling conventions, decoded into calls of the public ops.

`table` finds a row by name and runs it. A row is an `Entry` (`_entry`), which calls a public op, or a `Composite`
(`_composite`), which computes its own result. The subpackages hold the rows, by subject.

The conventions are those of libnd4j, the engine of Eclipse Deeplearning4j (Apache-2.0).
"""
