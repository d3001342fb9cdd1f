"""The op table: libnd4j's names and calling conventions, decoded into calls of the public ops.

The conventions are those of libnd4j, the engine of Eclipse Deeplearning4j (Apache-2.0).
"""
