-- The sorted sets of the keys and scopes that need an operator's attention. A score is when that ends.
local overrides = require('overrides')
local request = require('request')

local unusual = {
  open = request.shared_prefix .. 'open',
  paused = request.prefix .. 'paused',
  overridden = overrides.ENDS,
}

return unusual
