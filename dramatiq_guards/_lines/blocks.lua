-- What keeps a message that has just arrived from starting.
local claims = require('claims')
local lines = require('lines')
local places = require('places')
local pools = require('pools')
local records = require('records')
local request = require('request')

local now = request.now
local blocks = {}

local function has_others_ahead(claim, needs, ticket)
  if not next(lines.heads(claim.key)) then return false end
  if not claims.keeps_order(claim) then
    return pools.give_way_until(claim, needs.address, places.rank_for(claim, needs, ticket))
  end
  if claim.limit > 1 then return require('lock_lines').is_full(claim) end
  return pools.give_way_until(claim, needs.address, require('lock_ranks').rank_for(needs, ticket))
end

-- The claims that are not free for it: locks first, then the one that is ready last.
-- `won` has the keys at which its turn has come already.
function blocks.of(needs, ticket, won)
  local found = {}
  for _, claim in ipairs(needs.claims) do
    local at = claims.ready_at(claim)
    if at > now or (not won[claim.key] and has_others_ahead(claim, needs, ticket or request.NEVER)) then
      local block = {claim = claim, at = at, order = claim.kind == 'lock' and 2 * request.NEVER or at}
      table.insert(found, found[1] and found[1].order >= block.order and #found + 1 or 1, block)
    end
  end
  return found
end

-- For a message that has just joined the line, if that can be told.
function blocks.expected_wait(block)
  local claim = block.claim
  local spacing, waiting = claims.kind_of(claim).spacing(claim), records.counted(records.BY_KEY, claim.key)
  if claim.kind == 'lock' then return spacing > 0 and math.ceil(waiting * spacing) or nil end
  return block.at < request.NEVER and math.ceil(block.at - now + math.max(waiting - 1, 0) * spacing) or nil
end

return blocks
