// The overloads of torch.ops.foreach, as they follow from the op table.
#pragma once

#include "dispatch/signature.h"
#include "plan/call.h"

namespace foreach {

// Its schema has the op's fields in order, and then any outs.
struct Overload {
  const Op* op;
  Variant variant;
  std::string name;
  std::string forms;               // a letter of Argument::Form for each operand and parameter
  std::vector<std::string> names;  // of the fields, where aten's differ from the table's

  std::string qualified_name() const;
  std::string schema() const;
};

// Those of one op are in the order that torch.ops should try them.
const std::vector<Overload>& overloads();

}  // namespace foreach
