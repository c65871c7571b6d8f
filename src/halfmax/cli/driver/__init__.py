"""MIOpenDriver's softmax commands, run on halfmax and judged by its bound."""
