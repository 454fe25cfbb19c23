#pragma once

#include <string>
#include <vector>

#include <nccl.h>

namespace stand_in {

std::size_t size_of(ncclDataType_t type);

// Each part holds one rank's values.
std::string reduce(const std::vector<std::string>& parts, ncclDataType_t type,
                   ncclRedOp_t reduction);

}  // namespace stand_in
