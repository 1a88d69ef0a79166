#pragma once

#include <memory>
#include <typeinfo>

#include "parallel/communicator.h"

namespace onefold {

// Only this file's source includes c10d's headers, which are slow to compile. So a host finds its
// c10d::Backend by this type, and passes it untyped.
const std::type_info& c10d_backend_type();
std::shared_ptr<Communicator> c10d_communicator(void* backend);

}  // namespace onefold
