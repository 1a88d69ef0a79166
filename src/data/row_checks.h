#pragma once

#include "data/conversation.h"

namespace onefold {

// Each refuses a row that asks for something other than what would be trained.

// `where` names the object: a row, whose "images" are read, or else a message.
void refuse_media(const Json& object, const std::string& where, bool is_row = true);
// For a `kind` of row that has no masks: a prompt or a pair.
void refuse_weights(const Json& row, std::string_view kind, std::string_view remedy);
// Rows for DPO and KTO. `conversation` is what would be trained, or null for a row in no chat format.
void refuse_preferences(Fields& row, const Conversation* conversation);

}  // namespace onefold
