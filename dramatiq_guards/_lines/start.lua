-- Starts a message if all its claims are free and nobody waits for them. This is the common case, so it
-- does without the code for lines. See Start in __init__.py.
local claims = require('claims')
local request = require('request')

local input, now = request.input, request.now

return request.once(function()
  if input.deadline and now >= input.deadline then return cjson.null, true end
  local waiting, prefix = {}, request.line_prefix
  for _, claim in ipairs(input.claims) do
    if claims.ready_at(claim) > now then return cjson.null, true end
    waiting[#waiting + 1], waiting[#waiting + 2] = prefix .. 'line:' .. claim.key, prefix .. 'booking:' .. claim.key
    if claim.kind == 'lock' then waiting[#waiting + 1] = prefix .. 'order:' .. claim.key end
  end
  if waiting[1] and redis.call('EXISTS', unpack(waiting)) > 0 then return cjson.null, true end
  -- The first requests on an idle key must open their connections, so they count as a little later.
  input.warm_up = request.warm_up
  local grant = claims.take(input.claims, input)
  return grant, not (grant.receipts or grant.leased)
end)
