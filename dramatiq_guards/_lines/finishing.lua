-- The end of an execution: free its locks, and tell its circuit how it went.
local claims = require('claims')
local request = require('request')
local states = require('states')

local finishing = {}

function finishing.finish(ending)
  local result = {}
  for _, claim in ipairs(ending.claims) do
    local has_line = redis.call('EXISTS', request.prefix .. 'lines:' .. claim.key) == 1
    if has_line then
      local lines = require('lines')
      lines.wake(claim.key)
    end
    claims.kind_of(claim).finish(claim, ending, result, has_line)
    if string.find(claim.key, '^unique:') then require('collapsing').on_finish(claim.key, ending) end
  end
  if result.opened and ending.actor then
    require('openings').note(result.opened, states.edit(result.opened), ending.actor, ending.error)
  end
  return result
end

return finishing
