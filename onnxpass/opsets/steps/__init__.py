"""The versions at which an op's form or meaning changed, each with its step up and its step down.

    opset 12:  y = Squeeze<axes = [1]>(x)      ⇄      opset 13:  y = Squeeze(x, [1])

Any other reviewed version only added types, or attributes and operands that default to the old behaviour.
A step edits the node in place. The nodes that it adds are written for opset 13, and take their own steps.
"""

from onnxpass.opsets.steps import arithmetic, movement, pools_and_norms

# By op and by the opset that made the change. Below opset 11 the steps only lead up.
CHANGES = arithmetic.CHANGES | pools_and_norms.CHANGES | movement.CHANGES
